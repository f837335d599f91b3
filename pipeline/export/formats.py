"""What every export format does, and the formats of OpenAI, TRL, LLaMA-Factory and verl."""

import itertools
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import msgspec
import pyarrow as pa

from ...core.errors import CiprError
from ...core.jsontext import Json, dumps, spaced
from ...core.notations import Notation
from ...core.notations.base import write_reasoning
from ...core.ordering import in_call_order
from ...core.protocols.chat_completions import write_messages, write_tools
from ...core.records import Call, Message, Sample
from ...support.storage import write_json
from ..readers.formats.chat import BETWEEN_RESULTS
from ..readers.references import flaws

_OPENAI_NAME = re.compile(r"[\w-]{1,64}", re.ASCII)
_LIMIT = 2**63  # of the integer in which the JSON decoder of `datasets` gathers digits
_INEXACT = "a number that `datasets` cannot read back exactly"
_PARTIES = (("human", "observation"), ("gpt", "function_call"))
_COLUMNS = {"messages": "conversations", "system": "system", "tools": "tools"}


class Example(NamedTuple):
    """One side of a row, or that side up to one of its reference turns."""

    id: str
    source: str
    split: str
    sample: Sample


class NotExportable(Exception):
    """The format cannot hold this example. The message is the reason under which it is counted."""


class Exporter(ABC):
    by_turn: ClassVar[bool] = False  # whether each reference turn is an example of its own
    schema: ClassVar[pa.Schema | None] = None  # of Parquet files; without one, they are JSON Lines

    @abstractmethod
    def convert(self, example: Example, notes: set[str]) -> dict[str, Json]:
        """The records to append, by file. Whatever had to change is added to `notes`."""

    def finish(self, folder: Path, files: list[str]) -> None:  # noqa: B027  # few formats need it
        """Write what describes the files."""


class Unweighted(Exporter):
    """A format in which every assistant turn is trained on."""

    def __init__(self, train_on_history: bool) -> None:
        self._train_on_history = train_on_history

    def training_messages(self, sample: Sample, notes: set[str]) -> tuple[Message, ...]:
        messages = _training_messages(sample, notes)
        for _, flaw in flaws(messages):
            raise NotExportable(f"it would teach {flaw}")
        if any(message.weight == 0 for message in messages):
            if not self._train_on_history:
                raise NotExportable("it would teach a turn with `weight: 0` (--train-on-history allows that)")
            notes.add("`weight: 0` dropped, so that history is trained on too")
        return messages


def _training_messages(sample: Sample, notes: set[str]) -> tuple[Message, ...]:
    """The conversation for supervised training, less the references that would teach the wrong thing."""
    messages = in_call_order(sample.messages)
    if messages != list(sample.messages):
        notes.add("results put in the order of their calls")
    note_other_answers(sample, notes)
    for index, flaw in flaws(messages):
        if messages[index].weight:
            messages[index] = messages[index].replace(weight=0)
            notes.add(f"{flaw}, not trained on")
    while messages and not messages[-1].is_reference:
        messages.pop()
    if not messages:
        raise NotExportable("the reference is empty, and would teach an empty reply")
    return tuple(messages)


def note_other_answers(sample: Sample, notes: set[str]) -> None:
    calls = sample.messages[-1].calls
    only = [[(call.name, {key: [value] for key, value in call.arguments.items()}) for call in calls]]
    alternatives = sample.answers.alternatives if sample.answers else ()
    if alternatives and [[(call.name, call.arguments) for call in each] for each in alternatives] != only:
        notes.add("other accepted answers dropped")


class OpenAI(Exporter):
    """Its chat format for fine-tuning."""

    def convert(self, example: Example, notes: set[str]) -> dict[str, Json]:
        tools, messages = example.sample.tools, write_messages(_training_messages(example.sample, notes))
        for message in messages:
            for call in message.get("tool_calls", ()):
                call["function"]["arguments"] = spaced(call["function"]["arguments"])
            if "reasoning_content" in message:
                notes.add("`reasoning_content`, which OpenAI's own API does not define")
        if not all(_OPENAI_NAME.fullmatch(tool.name) for tool in tools):
            notes.add("a tool name that OpenAI's own API refuses")
        record = {"messages": messages} | ({"tools": write_tools(tools)} if tools else {})
        return {f"{example.split}.jsonl": record}


class Trl(Unweighted):
    """The conversational format of `SFTTrainer`.

    Messages must have the Json feature of `datasets`, whose decoder multiplies a number's digits by an
    inexact power of ten, so that 0.3 comes back as 0.30000000000000004. We write such a number as 30e-2
    instead: the same to every JSON reader, and one for which the product is right.
    """

    schema = pa.schema([("id", pa.string()), ("messages", pa.list_(pa.json_())), ("tools", pa.string())])

    def convert(self, example: Example, notes: set[str]) -> dict[str, Json]:
        messages = self.training_messages(example.sample, notes)
        written = write_messages(message.replace(weight=1) for message in messages)
        record = {
            "id": example.id,
            "messages": [dumps(_respelled(message)) for message in written],
            "tools": dumps(write_tools(example.sample.tools)),
        }
        return {f"{example.split}.parquet": record}


def _respelled(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _respelled(child) for key, child in value.items()}
    if isinstance(value, list):
        return list(map(_respelled, value))
    if isinstance(value, int) and abs(value) >= _LIMIT:
        raise NotExportable(_INEXACT)
    return msgspec.Raw(_spelling(value)) if isinstance(value, float) and value else value


def _spelling(number: float) -> str:
    shortest = Decimal(repr(abs(number)))
    for exponent in range(int(shortest.as_tuple().exponent), shortest.adjusted() - 19, -1):
        digits = int(shortest.scaleb(-exponent))
        # Beyond a float's precision, the neighbouring digits spell the same number.
        slack = int(Decimal(math.ulp(number)).scaleb(-exponent) / 2)
        for each in (digits, digits - slack, digits + slack):
            text = f"{each}e{exponent}"
            if each < _LIMIT and each * 10.0**exponent == float(text) == abs(number):
                return text if number > 0 else f"-{text}"
    raise NotExportable(_INEXACT)


class ShareGPT(Unweighted):
    """As LLaMA-Factory reads it: two parties take turns, and calls have no ids."""

    def convert(self, example: Example, notes: set[str]) -> dict[str, Json]:
        messages = self.training_messages(example.sample, notes)
        if any(message.name and message.role != "tool" for message in messages):
            notes.add("a speaker's name dropped")
        system = ""
        if messages[0].role == "system":
            system, messages = messages[0].content, messages[1:]
        turns = list(_turns(messages, notes))
        if any(role not in _PARTIES[number % 2] for number, (role, _) in enumerate(turns)):
            raise NotExportable("the user and the assistant do not take turns")
        record = {
            "id": example.id,
            "conversations": [{"from": role, "value": text} for role, text in turns],
            "system": system,
            "tools": spaced([tool["function"] for tool in write_tools(example.sample.tools)]),
        }
        return {f"{example.split}.jsonl": record}

    def finish(self, folder: Path, files: list[str]) -> None:
        entry = {"formatting": "sharegpt", "columns": _COLUMNS}
        write_json(folder / "dataset_info.json", {Path(f).stem: {"file_name": f} | entry for f in files})


def _turns(messages: tuple[Message, ...], notes: set[str]) -> Iterator[tuple[str, str]]:
    calls: tuple[Call, ...] = ()
    for are_results, group in itertools.groupby(messages, lambda message: message.role == "tool"):
        if are_results:
            yield "observation", _observation(list(group), calls)
            continue
        for message in group:
            calls = message.calls
            yield _turn(message, notes)


def _turn(message: Message, notes: set[str]) -> tuple[str, str]:
    if message.role != "assistant":
        return "human" if message.role == "user" else message.role, message.content
    thought = write_reasoning(message.reasoning)
    if not message.calls:
        return "gpt", thought + message.content
    if message.content:
        notes.add("text beside a call dropped")
    calls = _calls(message)
    return "function_call", thought + spaced(calls if len(calls) > 1 else calls[0])


def _observation(results: list[Message], calls: tuple[Call, ...]) -> str:
    """Only its place says which call a result answers."""
    if [result.call_id for result in results] != [call.id for call in calls]:
        raise NotExportable("results do not match the calls before them")
    if any(BETWEEN_RESULTS in result.content for result in results):
        raise NotExportable("a result holds the text that separates results")
    return BETWEEN_RESULTS.join(result.content for result in results)


def _string_fields(*names: str) -> list[tuple[str, pa.DataType]]:
    return [(name, pa.string()) for name in names]


class Verl(Exporter):
    """Prompts for reinforcement learning. There is no column for a row's tools, so the prompt holds them."""

    by_turn = True
    schema = pa.schema(
        [
            *_string_fields("data_source", "ability"),
            ("prompt", pa.list_(pa.struct(_string_fields("role", "content")))),
            ("reward_model", pa.struct(_string_fields("style", "ground_truth"))),
            ("extra_info", pa.struct([("index", pa.int64()), *_string_fields("split", "id", "calls")])),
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
                "calls": dumps(_calls(reference)),
            },
        }
        return {f"{example.split}.parquet": record}

    def _reads_back(self, turn: Message, sample: Sample) -> bool:
        with suppress(CiprError):
            parsed = self._notation.parse(self._notation.write_turn(turn), sample.tools)
            return dumps(_calls(parsed)) == dumps(_calls(turn))  # as text, since Python takes 1 for 1.0
        return False


def _calls(turn: Message) -> list[Json]:
    return [{"name": call.name, "arguments": call.arguments} for call in turn.calls]
