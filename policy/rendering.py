"""The text that a model sees before a turn and should answer with, through any chat template."""

import functools
import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

import jinja2
from transformers import PreTrainedTokenizerBase

from ..core.errors import CiprError, suggest
from ..core.jsontext import Json
from ..core.notations import NOTATIONS, Notation
from ..core.notations.base import END_THINK, THINK, Syntax, thinking_switches, write_reasoning
from ..core.notations.inferred import infer_syntax
from ..core.ordering import in_call_order, with_one_system_message
from ..core.protocols.chat_completions import write_messages, write_tools
from ..core.records import Call, Message, Tool
from ..core.replies import ReplyParser

_PROBE_SCHEMA = {
    "type": "object",
    "properties": {"probe_key": {"type": "string", "description": "Probe key."}},
}
_PROBE_TOOLS = [Tool(f"probe_tool_{n}", "Probe description.", _PROBE_SCHEMA) for n in (1, 2)]
_PROBE_CALLS = tuple(Call(f"probe_tool_{n}", {"probe_key": "probe value"}, f"call0000{n}") for n in (1, 2))
_PROBE_HISTORY = [Message("user", "Probe request.")]
_PROBE_REPLY = Message("assistant", "Probe reply.", reasoning="Probe reasoning.")
_PROBE_RULE, _PROBE_ANSWER = Message("system", "Probe rule."), _PROBE_REPLY.replace(reasoning="")
_PROBE_CALLING = _PROBE_REPLY.replace(content="", calls=_PROBE_CALLS[:1])

# For base models, which come without one.
_PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}### {{ message.role }}\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}### assistant\n{% endif %}"
)
_MARK = "ciprmark{}x"
_FOUND = re.compile(_MARK.format(r"\d+"))
_NOUNS = {"system": "a system message", "user": "a request", "assistant": "a reply", "tool": "a result"}
_BESIDE_A_CALL = "the text beside a call"


class Renderer:
    """Renders turns through a tokenizer's chat template.

    With `auto`, the template itself shows the tools and writes the calls, if a probe finds that it really
    does. Otherwise a notation writes them into plain messages.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, notation: str = "auto", thinking: bool = False
    ) -> None:
        if notation not in ("auto", *NOTATIONS):
            raise CiprError(f"unknown notation {notation!r}. {suggest(notation, ('auto', *NOTATIONS))}")
        self.tokenizer = tokenizer
        self.thinking = thinking
        self.template = ChatTemplate(tokenizer, thinking)
        self._notation: Notation | None = NOTATIONS.get(notation)
        self._why_not_native = ""
        try:
            self.syntax: Syntax = self._notation or self._native_syntax()
        except CiprError as error:
            self.syntax = self._notation = NOTATIONS["hermes"]
            self._why_not_native = f" ({error})"

    @property
    def native(self) -> bool:
        return self._notation is None

    @property
    def notation_setting(self) -> str:
        """The value of `--notation` that gives these prompts."""
        return "auto" if self.native else self.syntax.name

    @property
    def opens_reasoning(self) -> bool:
        """Whether a prompt ends with the tag that would otherwise begin the turn."""
        return not self._reasoning_tags[0]

    def __str__(self) -> str:
        how = "through the model's chat template" if self.native else "in the prompt"
        return f"{self.syntax.name} {how}{self._why_not_native}, thinking {'on' if self.thinking else 'off'}"

    def prompt(self, history: Sequence[Message], tools: Sequence[Tool]) -> str:
        """What the model is given at inference."""
        if self._notation:
            return self.template.prompt(self._notation.render(self._shown(history), tools))
        try:
            return self.template.prompt(write_messages(self._shown(history)), tools)
        except CiprError as error:
            raise CiprError(f"{error} (try a named --notation)") from None

    def completion(
        self, prompt: str, history: Sequence[Message], tools: Sequence[Tool], turn: Message
    ) -> str:
        """What follows the history's `prompt` when the model makes this turn, up to its stop token."""
        (turn,) = self._shown([turn])
        if self._notation:
            text = self.template.lead + self._notation.write_turn(turn) + self.template.ending
            if _opens_reasoning(prompt):
                return text.removeprefix(THINK).lstrip() if turn.reasoning else f"\n{END_THINK}\n\n{text}"
            return text
        return self.template.turn(prompt, self._shown(history), tools, turn)

    def parse(self, output: str, tools: Sequence[Tool] = ()) -> Message:
        """The turn in a model's output, decoded with its special tokens."""
        self.check_parsable()
        return self._parse(output, tools)

    def check_parsable(self) -> None:
        if not self._can_parse:
            raise CiprError("calls in this model's own syntax cannot be parsed: choose a notation")

    def _parse(self, output: str, tools: Sequence[Tool]) -> Message:
        parser = ReplyParser(self.syntax, tags=self._reasoning_tags)
        return parser.parse(self._unframed(output), tools).message()

    def _unframed(self, output: str) -> str:
        text = self.template.without_ending(output).lstrip()
        return text.removeprefix(self.template.lead.lstrip()) if self._notation else text

    def _shown(self, messages: Sequence[Message]) -> list[Message]:
        if self.template.takes_one_system_message:
            messages = with_one_system_message(messages)
        shown = [m if self.thinking else m.replace(reasoning="") for m in in_call_order(messages)]
        return shown or [Message("system")]  # templates refuse an empty conversation

    @functools.cached_property
    def _can_parse(self) -> bool:
        """Otherwise a call might pass for a reply."""
        turn = _PROBE_REPLY.replace(content="", calls=_PROBE_CALLS[:1])
        text = self.completion(self.prompt(_PROBE_HISTORY, _PROBE_TOOLS), _PROBE_HISTORY, _PROBE_TOOLS, turn)
        try:
            return self._parse(text, _PROBE_TOOLS).calls == (_PROBE_CALLS[0].replace(id=""),)
        except CiprError:
            return False

    @functools.cached_property
    def _reasoning_tags(self) -> tuple[str, str]:
        """What a model writes around its reasoning. It opens with nothing if the prompt has done so."""
        prompt = self.prompt(_PROBE_HISTORY, _PROBE_TOOLS)
        if _opens_reasoning(prompt):
            return "", END_THINK
        text = self._unframed(self.completion(prompt, _PROBE_HISTORY, _PROBE_TOOLS, _PROBE_REPLY))
        opening, _, rest = text.partition(_PROBE_REPLY.reasoning)
        closing = rest.partition(_PROBE_REPLY.content)[0].split()
        return (opening.strip(), closing[0]) if closing else (THINK, END_THINK)

    def _native_syntax(self) -> Syntax:
        if not self.template.shows_tools:
            raise CiprError("the chat template does not show tools")
        prompt = self.template.prompt(write_messages(_PROBE_HISTORY), _PROBE_TOOLS)

        def inferred(calls: tuple[Call, ...]) -> Syntax:
            text = self.completion(prompt, _PROBE_HISTORY, _PROBE_TOOLS, Message("assistant", calls=calls))
            if not all(part in text for part in (*(call.name for call in calls), "probe value")):
                raise CiprError("the chat template does not show calls")
            return infer_syntax(self.template.without_ending(text).rpartition(END_THINK)[2].strip(), calls)

        try:
            return inferred(_PROBE_CALLS)
        except CiprError:  # some allow only one call a turn
            return inferred(_PROBE_CALLS[:1])


class ChatTemplate:
    """A tokenizer's template, and what probing it with a small conversation shows of its ways."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, thinking: bool) -> None:
        if not tokenizer.encode(_PROBE_REPLY.content, add_special_tokens=False):
            raise CiprError("the tokenizer has no vocabulary: are its files missing?")
        tokenizer.chat_template = tokenizer.chat_template or _PLAIN_TEMPLATE
        self._tokenizer, self._thinking = tokenizer, thinking
        special = (re.escape(token) for token in tokenizer.get_added_vocab() if token.strip())
        self._special = re.compile("|".join(special) or "(?!)")

        self._takes_system = _PROBE_RULE.content in self._probe(_PROBE_RULE, *_PROBE_HISTORY)
        offer, tool = self._probe(*_PROBE_HISTORY, tools=_PROBE_TOOLS, generate=True), _PROBE_TOOLS[0]
        self.shows_tools = all(part in offer for part in (tool.name, tool.description, "probe_key"))
        self._describes_arguments = "Probe key." in offer
        self.takes_one_system_message = not self._shows_later_system_messages()
        replying = self._probe(*_PROBE_HISTORY, _PROBE_REPLY)
        calling = self._probe(*_PROBE_HISTORY, _PROBE_CALLING)
        if _PROBE_REPLY.content not in replying:
            raise CiprError("the chat template cannot render a request and its reply")
        self._shows_reasoning = _PROBE_REPLY.reasoning in replying + calling
        self._opening, self._closing = self._reasoning_frame(calling)
        self.lead = self._lead()

        # A model stops at the first special token after its reply: the rest is the template's.
        self._suffix = replying.rpartition(_PROBE_REPLY.content)[2]
        stop = self._special.search(self._suffix)
        if not (stop or tokenizer.eos_token):
            raise CiprError("the tokenizer has no token that ends a turn")
        self.ending: str = self._suffix[: stop.end()] if stop else tokenizer.eos_token
        self.stop_tokens: list[str] = [stop[0] if stop else tokenizer.eos_token]
        if not calling.endswith(self._suffix):  # some end a call with a token of its own
            self.stop_tokens += filter(calling.rstrip().endswith, self._special.findall(calling)[-1:])

    def prompt(self, chat: list[Json], tools: Sequence[Tool] = ()) -> str:
        """Raises `CiprError` if the template refuses the conversation, or loses a part of it."""
        text, marked = self._prompt(chat, tools), _Marked(chat, tools, self._describes_arguments)
        marked.check(self._prompt(marked.chat, marked.tools))
        return text

    def turn(self, prompt: str, history: Sequence[Message], tools: Sequence[Tool], turn: Message) -> str:
        """What a model writes for a turn, from the end of its `prompt` to its stop token."""
        text = self._continuation(prompt, history, tools, turn)
        if text is None:
            text = self._after_a_plain_request(prompt, tools, turn)
        if text is None:
            raise CiprError("the chat template writes a finished turn differently from its prompt")
        return text.removesuffix(self._suffix) + self.ending if text.endswith(self._suffix) else text.rstrip()

    def _continuation(
        self, prompt: str, history: Sequence[Message], tools: Sequence[Tool], turn: Message
    ) -> str | None:
        """Templates omit reasoning that a model writes: an empty one, or that before a reply in words."""
        for filler in ("",) if turn.reasoning else ("", _PROBE_REPLY.reasoning):
            chat = write_messages([*history, turn.replace(reasoning=turn.reasoning or filler)])
            whole = self._render(self._placed(chat), tools, generate=False)
            if whole.startswith(prompt):
                text = whole.removeprefix(prompt).replace(filler, "", 1)
                is_shown = self._shows_reasoning and self._closing.strip() in text
                if is_shown or not (turn.reasoning and self._opening):
                    return text
                opening = "" if prompt.endswith(self._opening) else self._opening
                return opening + turn.reasoning + self._closing + text
        return None

    def _after_a_plain_request(self, prompt: str, tools: Sequence[Tool], turn: Message) -> str | None:
        """For templates that merge a turn with the one before it, or show the past anew once it is there."""
        chat = write_messages(_PROBE_HISTORY)
        start, past = self._prompt(chat, tools), self._render(chat, tools, generate=False)
        if self._opening and prompt.endswith(self._opening):
            answer = self._continuation(start, _PROBE_HISTORY, tools, turn.replace(reasoning=""))
            return answer and turn.reasoning + self._closing + answer
        opens_alike = prompt.endswith(start[shared_length(start, past) :])
        return self._continuation(start, _PROBE_HISTORY, tools, turn) if opens_alike else None

    def without_ending(self, output: str) -> str:
        for stop in filter(None, (*self.stop_tokens, self._tokenizer.eos_token)):
            output = output.partition(stop)[0]
        return output

    def _shows_later_system_messages(self) -> bool:
        chat = write_messages(
            [_PROBE_RULE, _PROBE_RULE, *_PROBE_HISTORY, _PROBE_ANSWER, _PROBE_RULE, *_PROBE_HISTORY]
        )
        try:
            self.prompt(chat)
            self.prompt(chat, _PROBE_TOOLS if self.shows_tools else ())
        except CiprError:
            return False
        return True

    def _reasoning_frame(self, calling: str) -> tuple[str, str]:
        """What stands around reasoning, if that is all that reasoning adds to a turn."""
        if not self._shows_reasoning:
            added = write_reasoning(_PROBE_REPLY.reasoning)
        else:
            start, bare = self._probe(*_PROBE_HISTORY, generate=True), _PROBE_CALLING.replace(reasoning="")
            rest = self._probe(*_PROBE_HISTORY, bare).removeprefix(start)
            if not (
                calling.startswith(start) and calling.endswith(rest) and _PROBE_REPLY.reasoning in calling
            ):
                return "", ""
            added = calling.removeprefix(start).removesuffix(rest)
        opening, _, closing = added.partition(_PROBE_REPLY.reasoning)
        return opening, closing

    def _lead(self) -> str:
        """What a model writes before any reply in words, such as gpt-oss's channel."""
        start, whole = (
            self._probe(*_PROBE_HISTORY, generate=True),
            self._probe(*_PROBE_HISTORY, _PROBE_ANSWER),
        )
        lead = (
            whole.removeprefix(start).partition(_PROBE_ANSWER.content)[0] if whole.startswith(start) else ""
        )
        return "" if lead.isspace() or THINK in lead or END_THINK in lead else lead

    def _prompt(self, chat: list[Json], tools: Sequence[Tool]) -> str:
        return self._render(self._placed(chat), tools, generate=True)

    def _placed(self, chat: list[Json]) -> list[Json]:
        """Where a template has no system role, the first request begins with its text."""
        if self._takes_system or not chat or chat[0]["role"] != "system":
            return chat
        system, *rest = chat
        request = [rest.pop(0)["content"]] if rest and rest[0]["role"] == "user" else []
        return [{"role": "user", "content": "\n\n".join([system["content"], *request])}, *rest]

    def _probe(self, *messages: Message, tools: Sequence[Tool] = (), generate: bool = False) -> str:
        try:
            return self._render(write_messages(messages), tools, generate)
        except CiprError:
            return ""

    def _render(self, chat: list[Json], tools: Sequence[Tool], generate: bool) -> str:
        try:
            text = self._tokenizer.apply_chat_template(
                chat,
                tools=[*write_tools(tool.replace(strict=False) for tool in tools)] or None,
                add_generation_prompt=generate,
                tokenize=False,
                **thinking_switches(self._thinking),
            )
        except (jinja2.TemplateError, TypeError, ValueError, LookupError) as error:
            raise CiprError(f"the chat template refuses: {error}") from None
        return str(text)


class _Part(NamedTuple):
    noun: str
    marks: list[str]
    has_its_place: bool  # in the course of the conversation


class _Marked:
    """A conversation with a mark on each of its parts, to find what a template loses.

    The texts themselves could not be searched for: templates escape them, and a short one stands everywhere.
    """

    def __init__(self, chat: list[Json], tools: Sequence[Tool], with_arguments: bool) -> None:
        self._parts: list[_Part] = []
        self.tools = [self._tool(tool, with_arguments) for tool in tools]
        self.chat = list(map(self._message, chat))

    def check(self, rendered: str) -> None:
        """Templates may move system messages, and hide reasoning and the text beside a call."""
        places = {mark: place for place, mark in enumerate(dict.fromkeys(_FOUND.findall(rendered)))}
        latest, before = -1, ""
        for noun, marks, has_its_place in self._parts:
            found = [places[mark] for mark in marks if mark in places]
            if not found and noun == _BESIDE_A_CALL:
                continue
            if len(found) < len(marks):
                raise CiprError(f"the chat template leaves out {'part of ' if found else ''}{noun}")
            if has_its_place:
                if found[0] < latest:
                    raise CiprError(f"the chat template moves {before} after {noun}")
                latest, before = found[-1], noun

    def _marks(self, noun: str, count: int, has_its_place: bool = False) -> list[str]:
        marks = [_MARK.format(2 * len(self._parts) + n) for n in range(count)]
        self._parts.append(_Part(noun, marks, has_its_place))
        return marks

    def _tool(self, tool: Tool, with_arguments: bool) -> Tool:
        (mark,), schema = self._marks("a tool", 1), tool.parameters
        if with_arguments and "properties" in schema:
            schema = schema | {"properties": {k: self._argument(v) for k, v in schema["properties"].items()}}
        return tool.replace(description=mark, parameters=schema)

    def _argument(self, schema: Json | bool) -> Json | bool:
        if not isinstance(schema, dict):
            return schema
        return schema | {"description": self._marks("an argument of a tool", 1)[0]}

    def _message(self, message: Json) -> Json:
        marked, role, calls = dict(message), message["role"], message.get("tool_calls")
        if message["content"].strip():
            first, last = self._marks(_BESIDE_A_CALL if calls else _NOUNS[role], 2, role != "system")
            marked["content"] = f"{first} {message['content']} {last}"
        if calls:
            marked["tool_calls"] = list(map(self._call, calls))
        return marked

    def _call(self, call: Json) -> Json:
        (mark,) = self._marks("a call", 1)
        return call | {"function": call["function"] | {"arguments": {"key": mark}}}


def _opens_reasoning(prompt: str) -> bool:
    return prompt.rstrip().endswith(THINK)


def shared_length(*sequences: Sequence[object]) -> int:
    """How many leading items all the sequences have in common."""
    columns = zip(*sequences, strict=False)
    return sum(1 for _ in itertools.takewhile(lambda items: len(set(items)) == 1, columns))
