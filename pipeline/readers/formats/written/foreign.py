"""Refusing text that plainly holds a call which we could not read. As a reply, it would teach not to call."""

import re

from .....core.errors import CiprError
from .....core.records import Sample
from .calls import CODE

_KEY = r"""["'](?:name|function|tool|action|(?:tool|function|api|recipient)_name)["']\s*:\s*"""
_ARGUMENTS = r"""["'](?:arguments|args|parameters|params|(?:tool_|action_)?input)["']\s*:"""
_MARKED = re.compile(
    # A tag or special token, with more than prose after it.
    r"(?:<[^<>\s/]{0,20}(?:tool|function|action)s?[_▁-]?(?:call|use|start|request)[^<>\n]{0,99}>"
    r"|\[TOOL_(?:CALLS|REQUEST)\]|<\|python_tag\|>|\bfunctools(?=\[\{))"
    r"(?=(?:\s|\\n)*(?:[\[{]|<[^/]|[\w.:-]+(?:[({\[<]|\n\s*[{<`])|\Z))"
    r"|<(?:[\w｜]{1,20}:?)?invoke name=|\bto=functions\.|✿FUNCTION✿|<use_mcp_tool>|<parameter="  # noqa: RUF001
    r"|^Action: *[^\n]+\s+Action Input:",
    re.IGNORECASE | re.MULTILINE,
)
_WHOLLY_JSON = re.compile(rf"""[\s\[]*\{{\s*{_KEY}["'][^"'\n]+["']\s*,\s*["']arguments["']\s*:""")
_WHOLLY_LIST = re.compile(r"\s*\[([^()\[\],\n]*[^()\[\],\s])\((?:\)|[\w -]+=).*\]\s*", re.DOTALL)
# Each has the name of what is called as its only group. These count in code too.
_AS_DATA = (
    # With a description or a schema, the reply only tells of the tool.
    rf"""{_KEY}["'](?:functions\.)?([^"'\n]+)["'](?!\s*,\s*(?:["']description|{_ARGUMENTS}\s*\{{\s*["']type["']\W+object))""",
    r"^[ \t-]*(?:name|tool|function): *([^\n]+)\n\s*(?:arguments|args|parameters):",
    r"""\A[\s\[]*\{\s*["']([^"'\n]+)["']\s*:\s*(?:\{|["']\{)""",
    r"^[ \t]*(?:<\w+>\s*)?<function=([^<>\n]+)>",
    r"^[ \t]*(?:<\w+>\s*\[?|\[)([^()\[\],\n]+?) ?\(\s*(?:\w+\s*=|\))",
    r"```tool_(?:code|call)\s+(?:print\(|\[)?(?:default_api\.)?([\w.-]+)\(",
)
_AS_TEXT = (
    r"""(?<![\w.-])(?:functions\.)?([\w.-]+)\(\s*(?:\w+\s*=\s*["'\[{\d-]|\w+\s*=\s*(?i:true|false)|\{\s*["'])""",
    r"""(?<![\w.-])([\w.-]++)\(\s*+\{?\s*+\w++:\s*+["'\[{\d-]""",
    r"\bto=([\w.-]++)\s*+<\|",
    r"""^[ \t]*([\w.-]+)\((?:["'\d][^\n]*)?\)[ \t]*$""",
    r"""\[([^()\[\],\n]+)\(["'\d{\[][^\n]*\)\](?!\()""",
    r"""^[ \t]*([\w.-]+):\s*\{\s*["']""",
    r"""(?<![\w.-])([\w.-]++)(?:\s|</?\w+>|\b(?:with|arguments|args)\b:?){0,9}\{\s*["']""",
    r"^[ \t]*<([\w.-]+)>\s*<\w",
    r"""<\w+ name=["']([^"'\n]+)["']\s*>""",
    r"^Action: *([^\n\[(]*[^\s\[(])",
)
_IN_ANY_TEXT, _OUTSIDE_CODE = (re.compile("|".join(each), re.MULTILINE) for each in (_AS_DATA, _AS_TEXT))
_TELLTALE = re.compile(r"[<\[{(=✿]|(?:Action|arguments|args|parameters):")  # which most replies lack
_CODE = re.compile(CODE, re.DOTALL)
_WHOLLY_CODE = re.compile(r"\s*```(?!tool_)\w*\s([^`]*)```\s*|\s*`([^`]*)`\s*")


def check_no_call(text: str, sample: Sample) -> None:
    if not _TELLTALE.search(text):
        return
    if code := _WHOLLY_CODE.fullmatch(text):  # which then quotes nothing
        text = code[1] or code[2] or ""
    prose = _CODE.sub("…", text) if "`" in text else text
    if found := _MARKED.search(prose) or _WHOLLY_JSON.match(text) or _call_to_tool(text, prose, sample):
        shown = found.string[found.start() :].strip()[:40]
        raise CiprError(f"a call is written as text, in a notation that no format reads, at {shown!r}")
    # With no tools at all, this may be what some Python printed.
    prompts = (message.content for message in sample.messages if message.role == "system")
    if (listed := _WHOLLY_LIST.fullmatch(text)) and (sample.tools or any(listed[1] in p for p in prompts)):
        raise CiprError(f"a call is written as text, to a tool that is not offered, at {listed[1]!r}")


def _call_to_tool(text: str, prose: str, sample: Sample) -> re.Match[str] | None:
    if not (names := {tool.name for tool in sample.tools if tool.name in text}):
        return None
    found = (*_IN_ANY_TEXT.finditer(text), *_OUTSIDE_CODE.finditer(prose))
    return next((each for each in found if not names.isdisjoint(each.groups())), None)
