"""A tokenizer's chat template, and what probing it shows."""

import re
from collections.abc import Sequence

import jinja2
from transformers import PreTrainedTokenizerBase

from ..core.errors import CiprError
from ..core.jsontext import Json
from ..core.notations.base import END_THINK, THINK, thinking_switches, write_reasoning
from ..core.protocols.chat_completions import write_messages, write_tools
from ..core.records import Call, Message, Tool
from .marks import Marked
from .vocabulary import shared_length

_PROBE_SCHEMA = {
    "type": "object",
    "properties": {"probe_key": {"type": "string", "description": "Probe key."}},
}
PROBE_TOOLS = [Tool(f"probe_tool_{n}", "Probe description.", _PROBE_SCHEMA) for n in (1, 2)]
PROBE_CALLS = tuple(Call(f"probe_tool_{n}", {"probe_key": "probe value"}, f"call0000{n}") for n in (1, 2))
PROBE_HISTORY = [Message("user", "Probe request.")]
PROBE_REPLY = Message("assistant", "Probe reply.", reasoning="Probe reasoning.")
_PROBE_RULE, _PROBE_ANSWER = Message("system", "Probe rule."), PROBE_REPLY.replace(reasoning="")
_PROBE_CALLING = PROBE_REPLY.replace(content="", calls=PROBE_CALLS[:1])

# For base models, which come without one.
_PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}### {{ message.role }}\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}### assistant\n{% endif %}"
)


class ChatTemplate:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, thinking: bool) -> None:
        if not tokenizer.encode(PROBE_REPLY.content, add_special_tokens=False):
            raise CiprError("the tokenizer has no vocabulary: are its files missing?")
        tokenizer.chat_template = tokenizer.chat_template or _PLAIN_TEMPLATE
        self._tokenizer, self._thinking = tokenizer, thinking
        special = (re.escape(token) for token in tokenizer.get_added_vocab() if token.strip())
        self._special = re.compile("|".join(special) or "(?!)")

        self._takes_system = _PROBE_RULE.content in self._probe(_PROBE_RULE, *PROBE_HISTORY)
        offer, tool = self._probe(*PROBE_HISTORY, tools=PROBE_TOOLS, generate=True), PROBE_TOOLS[0]
        self.shows_tools = all(part in offer for part in (tool.name, tool.description, "probe_key"))
        self._describes_arguments = "Probe key." in offer
        self.takes_one_system_message = not self._shows_later_system_messages()
        replying = self._probe(*PROBE_HISTORY, PROBE_REPLY)
        calling = self._probe(*PROBE_HISTORY, _PROBE_CALLING)
        if PROBE_REPLY.content not in replying:
            raise CiprError("the chat template cannot render a request and its reply")
        self._shows_reasoning = PROBE_REPLY.reasoning in replying + calling
        self._opening, self._closing = self._reasoning_frame(calling)
        self.lead = self._lead()

        # A model stops at the first special token after its reply: the rest is the template's.
        self._suffix = replying.rpartition(PROBE_REPLY.content)[2]
        stop = self._special.search(self._suffix)
        if not (stop or tokenizer.eos_token):
            raise CiprError("the tokenizer has no token that ends a turn")
        self.ending: str = self._suffix[: stop.end()] if stop else tokenizer.eos_token
        self.stop_tokens: list[str] = [stop[0] if stop else tokenizer.eos_token]
        if not calling.endswith(self._suffix):  # some end a call with a token of its own
            self.stop_tokens += filter(calling.rstrip().endswith, self._special.findall(calling)[-1:])

    def prompt(self, chat: list[Json], tools: Sequence[Tool] = ()) -> str:
        """Raises `CiprError` if the template refuses the conversation, or loses a part of it."""
        text, marked = self._prompt(chat, tools), Marked(chat, tools, self._describes_arguments)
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
        for filler in ("",) if turn.reasoning else ("", PROBE_REPLY.reasoning):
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
        chat = write_messages(PROBE_HISTORY)
        start, past = self._prompt(chat, tools), self._render(chat, tools, generate=False)
        if self._opening and prompt.endswith(self._opening):
            answer = self._continuation(start, PROBE_HISTORY, tools, turn.replace(reasoning=""))
            return answer and turn.reasoning + self._closing + answer
        opens_alike = prompt.endswith(start[shared_length(start, past) :])
        return self._continuation(start, PROBE_HISTORY, tools, turn) if opens_alike else None

    def without_ending(self, output: str) -> str:
        for stop in filter(None, (*self.stop_tokens, self._tokenizer.eos_token)):
            output = output.partition(stop)[0]
        return output

    def _shows_later_system_messages(self) -> bool:
        chat = write_messages(
            [_PROBE_RULE, _PROBE_RULE, *PROBE_HISTORY, _PROBE_ANSWER, _PROBE_RULE, *PROBE_HISTORY]
        )
        try:
            self.prompt(chat)
            self.prompt(chat, PROBE_TOOLS if self.shows_tools else ())
        except CiprError:
            return False
        return True

    def _reasoning_frame(self, calling: str) -> tuple[str, str]:
        """What stands around reasoning, if that is all that reasoning adds to a turn."""
        if not self._shows_reasoning:
            added = write_reasoning(PROBE_REPLY.reasoning)
        else:
            start, bare = self._probe(*PROBE_HISTORY, generate=True), _PROBE_CALLING.replace(reasoning="")
            rest = self._probe(*PROBE_HISTORY, bare).removeprefix(start)
            if not (
                calling.startswith(start) and calling.endswith(rest) and PROBE_REPLY.reasoning in calling
            ):
                return "", ""
            added = calling.removeprefix(start).removesuffix(rest)
        opening, _, closing = added.partition(PROBE_REPLY.reasoning)
        return opening, closing

    def _lead(self) -> str:
        """What a model writes before any reply in words, such as gpt-oss's channel."""
        start, whole = self._probe(*PROBE_HISTORY, generate=True), self._probe(*PROBE_HISTORY, _PROBE_ANSWER)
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
                tools=[*write_tools(tools)] or None,
                add_generation_prompt=generate,
                tokenize=False,
                **thinking_switches(self._thinking),
            )
        except (jinja2.TemplateError, TypeError, ValueError, LookupError) as error:
            raise CiprError(f"the chat template refuses: {error}") from None
        return str(text)
