"""A tokenizer's chat template, and what probing it shows."""

import re
from collections.abc import Sequence

import jinja2
from transformers import PreTrainedTokenizerBase

from ..core.chat import write_messages, write_tools
from ..core.errors import CiprError
from ..core.jsontext import Json
from ..core.records import Call, Message, Tool

_PROBE_SCHEMA = {"type": "object", "properties": {"probe_key": {"type": "string", "description": "A key."}}}
PROBE_TOOLS = [Tool(f"probe_tool_{n}", "Probe description.", _PROBE_SCHEMA) for n in (1, 2)]
PROBE_CALLS = tuple(Call(f"probe_tool_{n}", {"probe_key": "probe value"}, f"call0000{n}") for n in (1, 2))
PROBE_HISTORY = [Message("user", "Probe request.")]
PROBE_REPLY = Message("assistant", "Probe reply.", reasoning="Probe reasoning.")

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

        self._takes_system = "Probe rule." in self._probe(Message("system", "Probe rule."), *PROBE_HISTORY)
        replying = self._probe(*PROBE_HISTORY, PROBE_REPLY)
        calling = self._probe(*PROBE_HISTORY, PROBE_REPLY.replace(content="", calls=PROBE_CALLS[:1]))
        if PROBE_REPLY.content not in replying:
            raise CiprError("the chat template cannot render a request and its reply")
        self.shows_reasoning = PROBE_REPLY.reasoning in replying + calling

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
        return self._render(self._placed(chat), tools, generate=True)

    def turn(self, prompt: str, history: Sequence[Message], tools: Sequence[Tool], turn: Message) -> str:
        """What the template writes for a turn, from the end of its `prompt` to its stop token.

        Templates merge a turn with an assistant turn before it, or omit the empty reasoning that the prompt
        has opened. It is then rendered after a plain request, or with reasoning that is taken out again.
        """
        for context in (history, PROBE_HISTORY):
            start = prompt if context is history else self.prompt(write_messages(context), tools)
            for filler in ("", PROBE_REPLY.reasoning):
                chat = write_messages([*context, turn.replace(reasoning=turn.reasoning or filler)])
                whole = self._render(self._placed(chat), tools, generate=False)
                if whole.startswith(start):
                    text = whole[len(start) :].replace(filler, "", 1)
                    is_usual = text.endswith(self._suffix)
                    return text.removesuffix(self._suffix) + self.ending if is_usual else text.rstrip()
        raise CiprError("the chat template writes a finished turn differently from its prompt")

    def without_ending(self, output: str) -> str:
        for stop in filter(None, (*self.stop_tokens, self._tokenizer.eos_token)):
            output = output.partition(stop)[0]
        return output

    def _placed(self, chat: list[Json]) -> list[Json]:
        """Where a template has no system role, the first request begins with its text."""
        if self._takes_system or not chat or chat[0]["role"] != "system":
            return chat
        system, *rest = chat
        request = [rest.pop(0)["content"]] if rest and rest[0]["role"] == "user" else []
        return [{"role": "user", "content": "\n\n".join([system["content"], *request])}, *rest]

    def _probe(self, *messages: Message) -> str:
        try:
            return self._render(write_messages(messages), (), generate=False)
        except CiprError:
            return ""

    def _render(self, chat: list[Json], tools: Sequence[Tool], generate: bool) -> str:
        try:
            text = self._tokenizer.apply_chat_template(
                chat,
                tools=[*write_tools(tools)] or None,
                add_generation_prompt=generate,
                enable_thinking=self._thinking,
                tokenize=False,
            )
        except (jinja2.TemplateError, TypeError, ValueError, LookupError) as error:
            raise CiprError(f"the chat template refuses: {error}") from None
        return str(text)
