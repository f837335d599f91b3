"""The text that a model sees before a turn, and the text that it should answer with."""

import functools
import re
from collections.abc import Sequence

import jinja2
from transformers import PreTrainedTokenizerBase

from ..core.chat import write_messages, write_tools
from ..core.errors import CiprError, suggest
from ..core.jsontext import Json
from ..core.notations import NOTATIONS, Notation
from ..core.notations.base import END_THINK, THINK, Syntax
from ..core.notations.inferred import infer_syntax
from ..core.records import Call, Message, Tool

# For base models, which come without one.
_PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}### {{ message.role }}\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}### assistant\n{% endif %}"
)
_PROBE_ARGUMENTS = {
    "type": "object",
    "properties": {"probe_key": {"type": "string", "description": "A key."}},
}
_PROBE_TOOLS = [Tool(f"probe_tool_{n}", "Probe description.", _PROBE_ARGUMENTS) for n in (1, 2)]
_PROBE_CALLS = tuple(Call(f"probe_tool_{n}", {"probe_key": "probe value"}, f"call0000{n}") for n in (1, 2))
_PROBE_HISTORY = [Message("user", "Probe request.")]
_PROBE_REPLY = Message("assistant", "Probe reply.", reasoning="Probe reasoning.")


class Prompter:
    """Renders turns through a tokenizer's chat template.

    With `auto`, the template itself shows the tools and writes the calls, if a probe finds that it really
    does. Otherwise a notation writes them into plain messages.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, notation: str = "auto", thinking: bool = False
    ) -> None:
        if notation not in ("auto", *NOTATIONS):
            raise CiprError(f"unknown notation {notation!r}. {suggest(notation, ('auto', *NOTATIONS))}")
        tokenizer.chat_template = tokenizer.chat_template or _PLAIN_TEMPLATE
        self.tokenizer = tokenizer
        self.thinking = thinking
        self._notation: Notation | None = NOTATIONS.get(notation)
        self._why_not_native = ""

        rendered = self._template(write_messages([*_PROBE_HISTORY, _PROBE_REPLY]), (), generate=False)
        self._shows_reasoning = _PROBE_REPLY.reasoning in rendered
        self._suffix = rendered.rpartition(_PROBE_REPLY.content)[2]
        self.ending, self.stop_token = self._find_ending()
        try:
            self.syntax: Syntax = self._notation or self._native_syntax()
        except CiprError as error:
            self.syntax = self._notation = NOTATIONS["hermes"]
            self._why_not_native = f" (the model's chat template is no use for tools: {error})"

    @property
    def native(self) -> bool:
        return self._notation is None

    def __str__(self) -> str:
        how = "through the model's chat template" if self.native else "in the prompt"
        return f"{self.syntax.name} {how}{self._why_not_native}, thinking {'on' if self.thinking else 'off'}"

    def prompt(self, history: Sequence[Message], tools: Sequence[Tool]) -> str:
        """What the model is given at inference."""
        history = self._shown(history)
        if self._notation:
            return self._template(self._notation.render(history, tools), (), generate=True)
        return self._template(write_messages(history), tools, generate=True)

    def completion(
        self, prompt: str, history: Sequence[Message], tools: Sequence[Tool], turn: Message
    ) -> str:
        """What follows the history's `prompt` when the model makes this turn, up to its stop token."""
        turn = turn if self.thinking else turn.replace(reasoning="")
        if self._notation:
            text = self._notation.write_turn(turn)
            if prompt.rstrip().endswith(THINK):  # the template has opened the reasoning
                text = text.removeprefix(THINK).lstrip() if turn.reasoning else f"\n{END_THINK}\n\n{text}"
            return text + self.ending
        if turn.reasoning and not self._shows_reasoning:
            parts = (THINK, turn.reasoning, END_THINK, turn.content)
            turn = turn.replace(content="\n".join(filter(None, parts)), reasoning="")
        chat = write_messages([*self._shown(history), turn])
        whole = self._template(chat, tools, generate=False)
        if not whole.startswith(prompt):
            raise CiprError("a finished turn does not continue its own prompt")
        text = whole[len(prompt) :]
        return text.removesuffix(self._suffix) + self.ending if text.endswith(self._suffix) else text.rstrip()

    def parse(self, output: str, tools: Sequence[Tool] = ()) -> Message:
        """The turn in a model's output, decoded with its special tokens."""
        text, (opening, closing) = self._without_ending(output).lstrip(), self._reasoning_tags
        if text.startswith(opening):
            text = THINK + text.removeprefix(opening).replace(closing, END_THINK, 1)
        return self.syntax.parse(text, tools)

    def _without_ending(self, output: str) -> str:
        return output.partition(self.stop_token)[0].removesuffix(self.tokenizer.eos_token or "")

    def _shown(self, history: Sequence[Message]) -> list[Message]:
        shown = [message if self.thinking else message.replace(reasoning="") for message in history]
        return shown or [Message("system")]  # templates refuse an empty conversation

    def _template(self, chat: list[Json], tools: Sequence[Tool], generate: bool) -> str:
        try:
            text = self.tokenizer.apply_chat_template(
                chat,
                tools=[*write_tools(tools)] or None,
                add_generation_prompt=generate,
                enable_thinking=self.thinking,
                tokenize=False,
            )
        except (jinja2.TemplateError, TypeError, ValueError, LookupError) as error:
            raise CiprError(f"the chat template refuses: {error}") from None
        return str(text)

    def _find_ending(self) -> tuple[str, str]:
        """A model stops at the first special token after its reply: the rest is the template's."""
        special = "|".join(re.escape(token) for token in self.tokenizer.get_added_vocab() if token.strip())
        if special and (stop := re.search(special, self._suffix)):
            return self._suffix[: stop.end()], stop[0]
        if not self.tokenizer.eos_token:
            raise CiprError("the tokenizer has no token that ends a turn")
        return str(self.tokenizer.eos_token), str(self.tokenizer.eos_token)

    @functools.cached_property
    def _reasoning_tags(self) -> tuple[str, str]:
        """What a model writes around its reasoning. It opens with nothing if the prompt has done so."""
        prompt = self.prompt(_PROBE_HISTORY, _PROBE_TOOLS)
        if prompt.rstrip().endswith(THINK):
            return "", END_THINK
        text = self.completion(prompt, _PROBE_HISTORY, _PROBE_TOOLS, _PROBE_REPLY)
        opening, _, rest = text.partition(_PROBE_REPLY.reasoning)
        closing = rest.partition(_PROBE_REPLY.content)[0].split()
        return (opening.strip(), closing[0]) if closing else (THINK, END_THINK)

    def _native_syntax(self) -> Syntax:
        prompt = self.prompt(_PROBE_HISTORY, _PROBE_TOOLS)
        if not all(
            part in prompt for part in (_PROBE_TOOLS[0].name, _PROBE_TOOLS[0].description, "probe_key")
        ):
            raise CiprError("it does not show them")

        def written(calls: tuple[Call, ...]) -> str:
            text = self.completion(prompt, _PROBE_HISTORY, _PROBE_TOOLS, Message("assistant", calls=calls))
            if not all(part in text for part in (*(call.name for call in calls), "probe value")):
                raise CiprError("it does not show calls")
            return self._without_ending(text).rpartition(END_THINK)[2].strip()

        try:
            return infer_syntax(written(_PROBE_CALLS), _PROBE_CALLS)
        except CiprError:  # some allow only one call a turn
            return infer_syntax(written(_PROBE_CALLS[:1]), _PROBE_CALLS[:1])
