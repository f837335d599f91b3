"""OpenAI's chat fine-tuning format, with `tools` or the older `functions`."""

from ...core.chat import read_sample
from ...core.jsontext import Json
from ...core.records import Sample
from .base import Format


class OpenAI(Format):
    @staticmethod
    def recognises(record: Json) -> bool:
        return "messages" in record

    def convert(self, record: Json) -> Sample:
        return read_sample(record)
