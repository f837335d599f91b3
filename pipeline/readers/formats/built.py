"""Rows of a dataset that we built. The canonical side gets its original names back."""

import msgspec

from ....core.errors import CiprError
from ....core.jsontext import Json, dumps
from ....core.linking import link_calls
from ....core.pairs import Pair
from ....core.protocols.chat_completions import read_sample, write_messages, write_tools
from ....core.records import Sample
from ....core.renaming import rename
from .base import Format, SourceFile
from .turns import as_labelled


class Built(Format, frozen=True):
    def recognises(self, record: Json) -> bool:
        return "alignment" in record and "perturbed_messages" in record

    def convert(self, record: Json, file: SourceFile) -> Sample:
        texts = {
            key: dumps(value)
            for key, value in record.items()
            if isinstance(value, dict | list) and key != "alignment"
        }
        try:
            sample = Pair.from_row(record | texts).canonical
            names = [tool.origin.name or tool.name for tool in sample.tools]
            arguments = [
                {path: was[-1] for path, was in tool.origin.arguments.items()} for tool in sample.tools
            ]
            sample = rename(sample, names, arguments)
            chat = {"messages": write_messages(sample.messages), "tools": write_tools(sample.tools)}
            sample = read_sample(chat).replace(meta=dict(sample.meta), answers=sample.answers)
            return as_labelled(link_calls(sample))
        except (LookupError, TypeError, ValueError, AttributeError, msgspec.MsgspecError) as error:
            raise CiprError(f"not a whole row of a built dataset: {error!r}") from None
