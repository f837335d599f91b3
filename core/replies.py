"""The one parser of model output, whole or still arriving. Training, evaluation and serving all use it."""

import re
from collections.abc import Collection, Sequence

from .errors import CiprError
from .notations.base import END_THINK, THINK, Syntax, after_musing, split_reasoning
from .records import Call, Message, Record, Tool

LOOK_BACK = 256  # more than a label, a tag or a tool's name, with what decides its meaning

# Endings that the next characters may turn into a tag, or into a list of calls.
_OPEN_TAG = re.compile(r"(?:</?\w*)?\Z")
_OPEN_TAG_OR_LIST = re.compile(r"""(?:</?\w*|\[\s*(?:[\w.\-]*|["'].*))?\Z""")

# What a call looks like in any syntax: to any tool, to one on offer, and cut off as it begins.
_ANY_CALL = (
    r"</?tool_call|<function[=_]|<invoke name=|\[TOOL_CALLS]|<\W(?:python_tag|tool.call)|to=functions\.",
    r"""["']name["']\s*:\s*["'][^"'\n]*["']\s*,\s*["'](?:arguments|parameters)["']""",
    r"\[[\w.]+\(\w+=",
)
_CALL_TO = (
    r"""["'](?:name|function|tool)["']\s*:\s*["']{0}["']|(?<![\w.]){0}(?:\(\s*(?:\w+\s*=|\{{|\)]|\Z)|\{{")"""
)
_UNFINISHED = r"""<t(?:o(?:ol?\w*)?)?\Z|\A\s*(?:\[[\w.]*|\[?\s*\{\s*(?:["'].*)?)\Z"""


class UnparsedCall(Record, frozen=True):
    """An attempt at calling that does not parse."""

    text: str
    cause: str


Attempt = Call | UnparsedCall


class ParsedReply(Record, frozen=True):
    """A model's turn, in the names that it was shown."""

    attempts: tuple[Attempt, ...] = ()
    content: str = ""
    reasoning: str = ""
    cut_off: bool = False  # by the limit on its length

    @property
    def calls(self) -> tuple[Call, ...]:
        return tuple(attempt for attempt in self.attempts if isinstance(attempt, Call))

    def message(self) -> Message:
        """Raises `CiprError` if a call did not parse."""
        for attempt in self.attempts:
            if isinstance(attempt, UnparsedCall):
                raise CiprError(attempt.cause)
        return Message("assistant", self.content, self.reasoning, self.calls)


class ReplyParser(Record, frozen=True):
    """Tells reasoning, text and calls apart. No call is ever read from reasoning.

    Some chat templates open the reasoning in the prompt, even unasked, so all that precedes a closing tag is
    reasoning. Whoever renders the prompt knows the model's `tags`, of which the first is empty if the prompt
    ends inside reasoning. Behind a server we know only whether `thinking` was asked for.
    """

    syntax: Syntax | None  # None where a server parses the calls
    thinking: bool = False
    tags: tuple[str, str] = (THINK, END_THINK)
    may_call: bool = True  # if not, all calls stay unparsed

    def parse(
        self, text: str, tools: Sequence[Tool] = (), cut_off: bool = False, has_reasoned: bool = False
    ) -> ParsedReply:
        """Never raises: if one call is malformed, all from the first call onwards is one `UnparsedCall`.

        `has_reasoned` says that a server has set the reasoning apart, so that the text cannot begin in it.
        """
        text = text if has_reasoned else self._opened(text, cut_off)
        if not self.syntax:
            reasoning, content = split_reasoning(text)
            return ParsedReply((), content.strip(), reasoning, cut_off)
        start, cause = _first_call(text, self.syntax), "no tool is on offer"
        try:
            if self.may_call or start < 0:
                turn = self.syntax.parse(text, tools)
                return ParsedReply(turn.calls, turn.content, turn.reasoning, cut_off)
        except CiprError as error:
            cause = str(error)
        turn, unparsed = self.syntax.parse(text[:start]), UnparsedCall(text[start:].strip(), cause)
        return ParsedReply((unparsed,), turn.content, turn.reasoning, cut_off)

    def parse_partial(self, text: str, has_reasoned: bool = False) -> ParsedReply:
        """The reasoning and content of a text that is still arriving, as far as they are settled.

        `parse` will begin with them, unless `thinking` is off and the content proves to be reasoning.
        """
        assert self.syntax, "a server that parses the calls also decides what is content"
        if not (has_reasoned or text.lstrip().startswith(THINK)):
            # Only the whole call shows whether a closing tag after its start is part of a value.
            if not 0 <= _first_call(text, self.syntax) < text.find(END_THINK):
                text = self._opened(text)
            if self.thinking and not text.startswith(THINK):
                return ParsedReply()  # a closing tag may yet turn it all into reasoning
        if (end := _first_call(text, self.syntax)) < 0:
            end = unsettled_from(_OPEN_TAG_OR_LIST if self.syntax.opener == "[" else _OPEN_TAG, text)
        turn = self.syntax.parse(text[:end])
        return ParsedReply((), turn.content, turn.reasoning)

    def _opened(self, text: str, cut_off: bool = False) -> str:
        """The text with its reasoning in `<think>` tags, even if the prompt holds the first."""
        opening, closing = self.tags
        if text.startswith(opening):
            return THINK + text.removeprefix(opening).replace(closing, END_THINK, 1)
        before, is_closed, _ = text.partition(END_THINK)
        if text.lstrip().startswith(THINK) or (THINK in before and not self.thinking):
            return text
        is_reasoning = self._closes_outside_calls(text) if is_closed else self.thinking and cut_off
        return THINK + text if is_reasoning else text

    def _closes_outside_calls(self, text: str) -> bool:
        """A call's values may hold any text, a closing tag included."""
        try:
            return not self.syntax or END_THINK in self.syntax.parse(text).content
        except CiprError:
            return True


def _first_call(text: str, syntax: Syntax) -> int:
    """Where it opens, or -1. Reasoning may quote any tag."""
    _, answer = split_reasoning(text)
    return syntax.find_calls(text, len(text) - len(answer) + after_musing(answer))


def unsettled_from(ending: re.Pattern[str], text: str, start: int = 0) -> int:
    """Where the `ending` begins that more text may still change."""
    found = ending.search(text, max(start, len(text) - LOOK_BACK))
    return found.start() if found else len(text)


def check_abstains(reply: Message, names: Collection[str], cut_off: bool) -> None:
    """Refuse a reply that makes no call only because something went wrong. `names` are those on offer."""
    if reply.calls:
        return
    answer = reply.content[(mused := after_musing(reply.content)) :]
    if (cut_off or reply.reasoning or mused) and not answer.strip():
        raise CiprError("it ends before any answer")
    offered = f"(?:{'|'.join(map(re.escape, names)) or '(?!)'})"
    patterns = [*_ANY_CALL, _CALL_TO.format(offered)]
    if cut_off:
        patterns.append(_UNFINISHED)
    if attempt := re.search("|".join(patterns), answer, re.DOTALL):
        raise CiprError(f"a call that does not parse, at {answer[attempt.start() :][:40]!r}")


def stray_call(content: str, names: Collection[str]) -> UnparsedCall | None:
    """A call that was left in a reply's text. A sentence that tells of one, as in `I ran f(x=1)`, is none."""
    content = content.strip()
    is_sentence = content[:1].isalpha() and not content.startswith(tuple(names))
    try:
        check_abstains(Message("assistant", content), () if is_sentence else names, cut_off=False)
    except CiprError as error:
        return UnparsedCall(content, str(error))
    return None
