"""Requests for a catalog's tools, each with the call that answers it: from templates, or from a writer."""

import random
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jsonschema import Draft202012Validator
from msgspec import Struct, structs
from referencing import Registry

from ...core.conformance import violations
from ...core.errors import CiprError
from ...core.jsontext import Json, spaced
from ...core.linking import anchor
from ...core.mentions import Names, replace_mentions
from ...core.records import ArgumentPath, Call, Message, Sample, Tool
from ...core.schema import walk
from ...pipeline.synthetic.domains import CatalogDomain
from ...support.storage import read_versioned
from ...transforms.words import as_words, stems
from ..clients import Job
from ..constraints import Constraints
from ..requests import EvalRequest
from ..store import MODEL_WRITTEN
from ..writer import json_objects, prompt

FORMAT_VERSION = 1
_AT_ONCE, _ATTEMPTS = 5, 2  # requests in one reply of the writer, and replies for them
_REPEATS = 30  # of a template in a row, after which a tool is taken to have no other
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}\b)")
_PROMPT = """\
You write test cases for an assistant that calls tools. A test case is a message that a real person might \
send, and the arguments of the one call that fulfils it.

- The message says what the person wants, in their own words. It never gives the tool's name.
- It states every value of the arguments, spelled exactly as in the arguments. Invent concrete values.
- Give all required arguments, and an optional one only if the message asks for it.
- Vary the wording, the length and the values.

Write one JSON object on each line, and nothing else. Each has this form:
{{"message": "...", "arguments": {{...}}}}

The tool: {name}
What it does: {description}
The schema of its arguments: {schema}
{known}
Write {count} for this tool."""


class Task(Struct, frozen=True):
    tool: str
    request: str
    arguments: Json
    model_written_by: str | None = None


def as_sample(task: Task, tools: Sequence[Tool]) -> Sample:
    call = Call(task.tool, task.arguments, "call00001")
    messages = Message("user", task.request), Message("assistant", calls=(call,))
    meta = {MODEL_WRITTEN: task.model_written_by} if task.model_written_by else {}
    return anchor(Sample(messages, tuple(tools), meta=meta | Constraints().as_meta()))


def template_tasks(tool: Tool, seed: int = 0) -> Iterator[Task]:
    """Distinct ones, which depend on no other tool. None if it is deprecated, or no arguments fit it."""
    try:
        domain = CatalogDomain([tool])
    except CiprError:
        return
    rng, seen, repeats = random.Random(f"{seed}/{tool.name}"), set(), 0
    while repeats < _REPEATS:
        request, (call,) = domain.task(rng)
        repeats = repeats + 1 if request in seen else 0
        if not repeats:
            seen.add(request)
            yield Task(tool.name, request, call.arguments)


def write_tasks(
    tool: Tool, count: int, known: Sequence[Task], rejected: Counter[str], writer: str
) -> Job[list[Task]]:
    """Up to `count` sound ones, other than the `known`. `rejected` counts the rest by cause."""
    tasks: list[Task] = []
    for attempt in range(most_prompts(count)):
        if len(tasks) == count:
            break
        (response,) = yield [task_prompt(tool, count - len(tasks), [*known, *tasks], attempt)]
        if response.error:
            raise CiprError(f"the writer failed on {tool.name}: {response.error}")
        drafts = [each for each in json_objects(response) if "message" in each and "arguments" in each]
        rejected.update([] if drafts else ["a reply with no test case in it"])
        for draft in drafts:
            request, arguments = draft["message"], draft["arguments"]
            if not (isinstance(request, str) and request.strip() and isinstance(arguments, dict)):
                rejected["a message that is no text, or arguments that are no object"] += 1
            elif cause := fault(
                task := Task(tool.name, request.strip(), arguments, writer), tool, [*known, *tasks]
            ):
                rejected[cause] += 1
            elif len(tasks) < count:
                tasks.append(task)
    return tasks


def most_prompts(count: int) -> int:
    return _ATTEMPTS * -(-count // _AT_ONCE)


def task_prompt(tool: Tool, count: int, known: Sequence[Task] = (), attempt: int = 0) -> EvalRequest:
    earlier = "".join(f"Unlike: {spaced(task.request)}\n" for task in known[-2 * _AT_ONCE :])
    text = _PROMPT.format(
        name=tool.name,
        description=tool.description,
        schema=spaced(tool.parameters),
        known=earlier,
        count="1 test case" if count == 1 else f"{min(count, _AT_ONCE)} test cases",
    )
    return prompt(text, tool.name, repeat=f"{tool.name} {attempt}")


def fault(task: Task, tool: Tool, others: Collection[Task] = ()) -> str | None:
    """Why a model could not be blamed for failing this task, or praised for passing it."""
    validator = Draft202012Validator(tool.parameters, registry=Registry())  # or it would fetch remote $refs
    if violations(task.arguments, tool.parameters) or not validator.is_valid(task.arguments):
        return "arguments that the schema refuses"
    if replace_mentions(task.request, Names({tool.name: ""})) != task.request:
        return "a request that names its tool"
    schemas: dict[ArgumentPath | None, Json] = {}
    for node, path in walk(tool.parameters):
        schemas[path] = node | schemas.get(path, {})
    if not _is_stated(task.arguments, (), task.request, schemas):
        return "a value that the request never states"
    if any(task.request.casefold() == other.request.casefold() for other in others):
        return "a repeat"
    return None


def _is_stated(
    value: Any, path: ArgumentPath, request: str, schemas: Mapping[ArgumentPath | None, Json]
) -> bool:
    schema = schemas.get(path, {})
    if (
        value is None
        or value in (schema.get("default"), schema.get("const"))
        or schema.get("enum") == [value]
    ):
        return True
    if isinstance(value, dict):
        return all(_is_stated(child, (*path, key), request, schemas) for key, child in value.items())
    if isinstance(value, list):
        return bool(value) and all(_is_stated(item, path, request, schemas) for item in value)
    if isinstance(value, bool):  # nobody says "true", but they do say what it switches
        return not stems(path[-1]).isdisjoint(stems(request))
    if "enum" in schema and isinstance(value, str):
        value, request = as_words(value), as_words(request)
    elif not isinstance(value, str):
        value, request = str(value).removesuffix(".0"), _THOUSANDS.sub("", request)
    spelled = re.escape(value.strip().removesuffix(".").casefold())
    return bool(spelled and re.search(rf"(?<![a-z0-9]){spelled}(?![a-z0-9])", request.casefold()))


class WrittenTasks(Struct, kw_only=True):
    """`requests.json`. What the writer failed at is not tried again, so that runs have the same requests."""

    format_version: int = FORMAT_VERSION
    asked: dict[str, int] = {}  # how many the writer was asked for, by tool
    rejected: dict[str, int] = {}  # by cause
    requests: list[Task] = []

    @classmethod
    def read(cls, path: Path) -> "WrittenTasks":
        return read_versioned(path, cls, FORMAT_VERSION) if path.exists() else cls()

    def of(self, tool: Tool) -> list[Task]:
        return [task for task in self.requests if task.tool == tool.name]

    def fitting(self, tools: Sequence[Tool]) -> "WrittenTasks":
        """Less those that their tool no longer takes, which are to be written again."""
        by_name, asked, kept = {tool.name: tool for tool in tools}, Counter(self.asked), []
        for task in self.requests:
            if task.tool in by_name and fault(task, by_name[task.tool]):
                asked[task.tool] -= 1
            else:
                kept.append(task)
        return structs.replace(self, asked=dict(+asked), requests=kept)
