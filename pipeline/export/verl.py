"""verl's prompts for reinforcement learning. It has no column for a row's tools, so the prompt holds them."""

from contextlib import suppress

import pyarrow as pa

from ...core.errors import CiprError
from ...core.jsontext import Json, dumps
from ...core.notations import Notation
from ...core.records import Message, Sample
from .base import Example, Exporter, NotExportable, note_other_answers


def _texts(*names: str) -> list[tuple[str, pa.DataType]]:
    return [(name, pa.string()) for name in names]


class Verl(Exporter):
    by_turn = True
    schema = pa.schema(
        [
            *_texts("data_source", "ability"),
            ("prompt", pa.list_(pa.struct(_texts("role", "content")))),
            ("reward_model", pa.struct(_texts("style", "ground_truth"))),
            ("extra_info", pa.struct([("index", pa.int64()), *_texts("split", "id", "calls")])),
        ]
    )

    def __init__(self, notation: Notation) -> None:
        self._notation, self._written = notation, 0

    def convert(self, example: Example, notes: set[str]) -> dict[str, Json]:
        sample = example.sample
        *history, reference = sample.messages
        if sample.answers and sample.answers.expect == "any":
            raise NotExportable("any call is right, so there is no ground truth")
        if not history:
            raise NotExportable("the assistant speaks first")
        if not all(self._reads_back(m, sample) for m in sample.messages if m.role == "assistant"):
            raise NotExportable(f"a turn does not read back the same from the {self._notation.name} notation")
        note_other_answers(sample, notes)
        if any(message.reasoning for message in history):
            notes.add("earlier reasoning not shown")
        if any(message.name and message.role != "tool" for message in history):
            notes.add("a speaker's name dropped")
        index, self._written = self._written, self._written + 1
        record = {
            "data_source": example.source,
            "ability": "tool_calling",
            "prompt": self._notation.render(history, sample.tools),
            "reward_model": {"style": "rule", "ground_truth": self._notation.write_turn(reference)},
            "extra_info": {
                "index": index,
                "split": example.split,
                "id": example.id,
                "calls": _calls(reference),
            },
        }
        return {f"{example.split}.parquet": record}

    def _reads_back(self, turn: Message, sample: Sample) -> bool:
        with suppress(CiprError):
            return _calls(self._notation.parse(self._notation.write_turn(turn), sample.tools)) == _calls(turn)
        return False


def _calls(turn: Message) -> str:
    return dumps([{"name": call.name, "arguments": call.arguments} for call in turn.calls])
