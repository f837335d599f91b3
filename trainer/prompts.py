"""The text that a model sees before a turn, and the text that it should answer with."""

import functools
from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

from ..core.errors import CiprError, suggest
from ..core.notations import NOTATIONS, Notation
from ..core.notations.base import END_THINK, THINK, Syntax
from ..core.notations.inferred import infer_syntax
from ..core.ordering import in_call_order, with_one_system_message
from ..core.protocols.chat_completions import write_messages
from ..core.records import Call, Message, Tool
from .template import PROBE_CALLS, PROBE_HISTORY, PROBE_REPLY, PROBE_TOOLS, ChatTemplate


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
        text, (opening, closing) = self._unframed(output), self._reasoning_tags
        if text.startswith(opening):
            text = THINK + text.removeprefix(opening).replace(closing, END_THINK, 1)
        return self.syntax.parse(text, tools)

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
        turn = PROBE_REPLY.replace(content="", calls=PROBE_CALLS[:1])
        text = self.completion(self.prompt(PROBE_HISTORY, PROBE_TOOLS), PROBE_HISTORY, PROBE_TOOLS, turn)
        try:
            return self._parse(text, PROBE_TOOLS).calls == (PROBE_CALLS[0].replace(id=""),)
        except CiprError:
            return False

    @functools.cached_property
    def _reasoning_tags(self) -> tuple[str, str]:
        """What a model writes around its reasoning. It opens with nothing if the prompt has done so."""
        prompt = self.prompt(PROBE_HISTORY, PROBE_TOOLS)
        if _opens_reasoning(prompt):
            return "", END_THINK
        text = self._unframed(self.completion(prompt, PROBE_HISTORY, PROBE_TOOLS, PROBE_REPLY))
        opening, _, rest = text.partition(PROBE_REPLY.reasoning)
        closing = rest.partition(PROBE_REPLY.content)[0].split()
        return (opening.strip(), closing[0]) if closing else (THINK, END_THINK)

    def _native_syntax(self) -> Syntax:
        if not self.template.shows_tools:
            raise CiprError("the chat template does not show tools")
        prompt = self.template.prompt(write_messages(PROBE_HISTORY), PROBE_TOOLS)

        def inferred(calls: tuple[Call, ...]) -> Syntax:
            text = self.completion(prompt, PROBE_HISTORY, PROBE_TOOLS, Message("assistant", calls=calls))
            if not all(part in text for part in (*(call.name for call in calls), "probe value")):
                raise CiprError("the chat template does not show calls")
            return infer_syntax(self.template.without_ending(text).rpartition(END_THINK)[2].strip(), calls)

        try:
            return inferred(PROBE_CALLS)
        except CiprError:  # some allow only one call a turn
            return inferred(PROBE_CALLS[:1])


def _opens_reasoning(prompt: str) -> bool:
    return prompt.rstrip().endswith(THINK)
