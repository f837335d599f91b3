"""ShareGPT as LLaMA-Factory reads it: two parties take turns, and calls have no ids."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from ...core.jsontext import Json, spaced
from ...core.notations.base import write_reasoning
from ...core.protocols.chat_completions import write_tools
from ...core.records import Call, Message
from ...support.storage import write_json
from ..readers.formats.sharegpt import BETWEEN_RESULTS
from .base import Example, NotExportable, Unweighted

_PARTIES = (("human", "observation"), ("gpt", "function_call"))
_COLUMNS = {"messages": "conversations", "system": "system", "tools": "tools"}


class ShareGPT(Unweighted):
    def convert(self, example: Example, notes: set[str]) -> dict[str, Json]:
        messages = self.imitated(example.sample, notes)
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
    calls = [{"name": call.name, "arguments": call.arguments} for call in message.calls]
    return "function_call", thought + spaced(calls if len(calls) > 1 else calls[0])


def _observation(results: list[Message], calls: tuple[Call, ...]) -> str:
    """Only its place says which call a result answers."""
    if [result.call_id for result in results] != [call.id for call in calls]:
        raise NotExportable("results do not match the calls before them")
    if any(BETWEEN_RESULTS in result.content for result in results):
        raise NotExportable("a result holds the text that separates results")
    return BETWEEN_RESULTS.join(result.content for result in results)
