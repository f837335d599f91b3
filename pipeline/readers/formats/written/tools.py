"""Tools that are listed in the system prompt, or in a field that no format looks at."""

import contextlib
import re
from typing import Any, NamedTuple

from .....core.errors import CiprError
from .....core.jsontext import Json, as_text
from .....core.linking import anchor
from .....core.literals import value_at
from .....core.protocols.chat_completions import SCHEMA_KEYS, read_sample
from .....core.records import Origin, Sample
from ..turns import without
from .tags import CALL_TAGS, RESULT_TAGS, TOOL_TAGS, values_until

_TAKEN_OUT = "tools and instructions on their notation taken out of the system turn"
_FIELD = re.compile(
    r"(available|offered)?_?(tools?|functions?)_?(list|schemas?|specs|definitions|json)?", re.I
)
_LISTING = re.compile(
    # The instructions name the tags too, with nothing between them.
    rf"<(?P<tag>(?i:{TOOL_TAGS}))>(?=\s*[\[{{])"
    r"|(?P<block>-{3,4} BEGIN FUNCTION #\d+: )"
    r"""|(?:\[\s*)?\{\s*["'](?:name|type|function|description|parameters)["']"""
)
_BLOCK = re.compile(
    r"([^\n]+?) -+\s+Description: ?(.*?)"
    r"(?:\nParameters:(?=\s*\(1\) )(.*?)|\nNo parameters are required[^\n]*)?"
    r"\n+-+ END FUNCTION #\d+ -+",
    re.DOTALL,
)
_ARGUMENT = re.compile(r"^ *\(\d+\) ([^\n]+?) \(([^\n]*?), (required|optional)\): ?", re.MULTILINE)
_ALLOWED = re.compile(r"Allowed values: \[(`.*`)\]\s*\Z")

# In a prompt, these marks stand for a listing and for an example of a call.
_LISTED, _EXAMPLE = "\ufdd0", "\ufdd1"
_FRAMED = re.compile(
    rf"(?:<\|\w+\|>(?:\w+<\|\w+\|>)?|<\w+>|\[[A-Z_]+\]|```\w*)\s*{_LISTED}\s*"
    r"(?:<\|\w+\|>|</\w+>|\[/[A-Z_]+\]|```)"
)
_EXAMPLES = re.compile(
    rf"<({CALL_TAGS}|{RESULT_TAGS})>(?=\s*(?:[\[{{<\\]|[\w.]+\())(?:(?!</?\1>).)*</\1>"
    r"|<function=\w+>(?:(?!<function=).)*?</function>|\[\w+\(\w+ ?=[^\[\]\n]*\]",
    re.DOTALL | re.IGNORECASE,
)
_LEAD_IN = re.compile(
    r"(?:^|(?<=[.!?] ))(?:(?:here|these|the following|below|available|you (?:have access to|can use))\b"
    rf"[^.!?\n]*)?\b(?:tools|functions)\b[^.!?\n]*:\s*(?={_LISTED})"
    rf"|(?:^|(?<=[.!?] ))(?=[^.!?\n]*\b(?:calls?|example|format)\b)[^.!?\n]*:\s*(?={_EXAMPLE})",
    re.MULTILINE | re.IGNORECASE,
)
_SENTENCE_END = re.compile(r"(?<=[.!?] )|(?<=[\n。])")
_ON_NOTATION = re.compile(
    rf"{_EXAMPLE}|(?i:</?(?:{TOOL_TAGS}|{CALL_TAGS}|{RESULT_TAGS})>)|<(?:function|parameter)="
    r"|^(# Tools|Example:)\s*$|['\"]title['\"]: ['\"]FunctionCall"
    r"|^\s*(For each function call|Use the following pydantic|Should you decide to return the function)"
)


class _Listing(NamedTuple):
    tools: list[Any]
    end: int
    is_marked: bool  # as tools, by a tag or heading


def with_listed_tools(sample: Sample) -> Sample:
    if not sample.tools:
        sample = _with_field(sample)
    elif sample.answers:  # a benchmark's prompt stays as it was published
        return sample
    for number, message in enumerate(sample.messages):
        text = message.content
        if message.role == "system" and ("{" in text or "[]" in text or "BEGIN FUNCTION" in text):
            try:
                sample = _with_prompt(sample, number, text)
            except CiprError as error:
                raise CiprError(f"the tools in messages[{number}]: {error}") from None
    if _TAKEN_OUT not in sample.notes:
        return sample
    return sample.replace(messages=tuple(m for m in sample.messages if m.content or m.role != "system"))


def _with_field(sample: Sample) -> Sample:
    for key in filter(_FIELD.fullmatch, sample.meta):
        if tools := _bare_tools(as_text(sample.meta[key]).strip(), 0).tools:
            return _offering(sample.replace(meta=without(sample.meta, key)), tools)
    return sample


def _with_prompt(sample: Sample, number: int, text: str) -> Sample:
    """Beside tools that the record declares, an unmarked list is either their copy or the user's own text."""
    declared = {tool.name for tool in sample.tools}
    tools, kept, done, position = [], [], 0, 0
    while start := _LISTING.search(text, position):
        listing = _listing(text, start)
        position = max(listing.end, start.end())
        is_copy = any(_name(tool) in declared for tool in listing.tools)
        if listing.is_marked or (listing.tools and (is_copy or not declared)):
            tools += [tool for tool in listing.tools if _name(tool) not in declared]
            kept.append(text[done : start.start()])
            done = position
    if not kept:
        return sample
    messages = list(sample.messages)
    messages[number] = messages[number].replace(content=_own_words(_LISTED.join((*kept, text[done:]))))
    sample = sample.replace(messages=tuple(messages)).noting(_TAKEN_OUT)
    return _offering(sample, tools)


def _offering(sample: Sample, tools: list[Any]) -> Sample:
    read = read_sample({"messages": [], "tools": tools})
    added = (tool.replace(origin=Origin()) for tool in read.tools)
    unread = sample.meta.get("unread", {})
    meta = {"unread": read.meta["unread"] | unread} if read.meta and isinstance(unread, dict) else {}
    return anchor(sample.replace(tools=(*sample.tools, *added), meta=sample.meta | meta)).noting(*read.notes)


def _listing(text: str, start: re.Match[str]) -> _Listing:
    if start["tag"]:
        return _Listing(*values_until(f"</{start['tag']}>", text, start.end()), True)
    if not start["block"]:
        return _bare_tools(text, start.start())
    block = _BLOCK.match(text, start.end())
    if not block or " BEGIN FUNCTION #" in block[0]:
        raise CiprError(f"a numbered block is malformed at {text[start.start() :][:40]!r}")
    tool = {"name": block[1], "description": block[2].strip(), "parameters": _arguments(block[3] or "")}
    return _Listing([tool], block.end(), True)


def _bare_tools(text: str, start: int) -> _Listing:
    """The tools of the value that begins here, if it holds any."""
    with contextlib.suppress(CiprError):
        value, end = value_at(text, start)
        items = value if isinstance(value, list) else [value]
        return _Listing(items if any(map(_is_tool, items)) else [], end, False)
    return _Listing([], start, False)


def _is_tool(value: object) -> bool:
    """A product has a name and a description too, and a call has a name and `parameters`."""
    fields = _declaration(value)
    schema = next((fields[key] for key in SCHEMA_KEYS if key in fields), None)
    if not isinstance(schema, dict):
        return "name" in fields and fields is not value and "description" in fields
    is_described = "description" in fields and all(isinstance(each, dict) for each in schema.values())
    return "name" in fields and (is_described or "properties" in schema or schema.get("type") == "object")


def _declaration(value: object) -> Json:
    inner = value.get("function", value) if isinstance(value, dict) else None
    return inner if isinstance(inner, dict) else {}


def _name(tool: object) -> str:
    return str(_declaration(tool).get("name"))


def _arguments(text: str) -> Json:
    """From lines such as `(1) path (string, required): Where to look.`"""
    properties, required = {}, []
    _, *parts = _ARGUMENT.split(text)
    if text and not parts:
        raise CiprError(f"its parameters are malformed at {text.strip()[:40]!r}")
    for name, kind, need, about in zip(*(parts[n::4] for n in range(4)), strict=True):
        schema: Json = {"type": kind, "description": _ALLOWED.sub("", about).strip()}
        if allowed := _ALLOWED.search(about):
            values = re.findall("`(.*?)`", allowed[1])
            schema["enum"] = values if kind == "string" else [value_at(each, 0)[0] for each in values]
        properties[name] = schema
        required += [name] if need == "required" else []
    return {"type": "object", "properties": properties} | ({"required": required} if required else {})


def _own_words(prompt: str) -> str:
    """The prompt, less the listings and how to write calls: those are a notation's job."""
    text = _FRAMED.sub(_LISTED, re.sub(rf"{_LISTED}(?:[\s,]*{_LISTED})+", _LISTED, prompt))
    text = _LEAD_IN.sub("", _EXAMPLES.sub(_EXAMPLE, text))
    text = re.sub(rf"{_LISTED}\.?[ \t]*\n?", "\n", text)
    kept = "".join(part for part in _SENTENCE_END.split(text) if not _ON_NOTATION.search(part))
    return re.sub(r"\n{3,}", "\n\n", kept).strip()
