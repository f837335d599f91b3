"""A sample's reference turns as tokens, with the places where the model decides what to call."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..core.errors import CiprError
from ..core.records import Call, Message, Sample
from .choices import Choice
from .prompts import Prompter
from .vocabulary import Tokens, Vocabulary, shared_length

_PLACEHOLDER = "cipr_placeholder_{}_name"
_FOLLOWING_CHARACTERS = 24


@dataclass(frozen=True)
class Turn:
    message: Message
    prompt: Tokens
    completion: Tokens  # none for an empty reference, which teaches only its decision
    # If asked for: whether to call, and then which tool at each call, or once where a call would stand.
    choices: list[Choice]
    is_whole: bool  # False if some of its text or reasoning is not trained

    @property
    def targets(self) -> int:
        """The terms that this turn adds to the cross-entropy."""
        return len(self.completion) or 1

    def choices_only(self) -> "Turn":
        """To read its decisions, and none of the tokens after them."""
        return replace(self, completion=())


class _Fork(NamedTuple):
    """A choice, as text."""

    lead: str
    options: list[str]
    following: str


def trained_turns(sample: Sample) -> list[int]:
    """The indices of the reference turns, less one that accepts any call and so has nothing to teach."""
    indices = sample.reference_indices()
    return indices[:-1] if sample.answers and sample.answers.expect == "any" else indices


def offered_names(sample: Sample) -> list[str]:
    return list(dict.fromkeys(tool.name for tool in sample.tools))


class Encoder:
    def __init__(self, prompter: Prompter) -> None:
        self.prompter = prompter
        self.vocabulary = Vocabulary(prompter.tokenizer)

    def encode(self, sample: Sample, decisions: bool) -> list[Turn]:
        return [self.turn(sample, index, decisions) for index in trained_turns(sample)]

    def prompt(self, sample: Sample, index: int) -> Tokens:
        return self.vocabulary.encode([self.prompter.prompt(sample.messages[:index], sample.tools)])[0]

    def turn(self, sample: Sample, index: int, decisions: bool) -> Turn:
        """Each turn is rendered from its own prompt, since templates show a past turn differently."""
        history, message = sample.messages[:index], sample.messages[index]
        prompt = self.prompter.prompt(history, sample.tools)
        write = functools.partial(self.prompter.completion, prompt, history, sample.tools)
        text = write(message) if message.calls or message.content.strip() else ""
        # Found even when not wanted: it refuses a turn whose calls the template leaves out.
        forks = self._forks(write, message, offered_names(sample))
        expected = (message.content, message.reasoning if self.prompter.thinking else "")
        return Turn(
            message,
            self.vocabulary.encode([prompt])[0],
            self.vocabulary.encode_after(prompt, [text])[0],
            [Choice(self.vocabulary, prompt, *fork) for fork in forks] if decisions or not text else [],
            is_whole=all(part.strip() in text for part in expected),
        )

    def _forks(self, write: Callable[[Message], str], message: Message, names: list[str]) -> list[_Fork]:
        syntax = self.prompter.syntax
        if not message.calls:  # try a call where one would have stood, after any reasoning
            message = message.replace(content="", calls=(Call(min(names, default="tool"), {}, "call00000"),))

        # Names are located by rendering placeholders: the real ones may also stand in text and values.
        masked = tuple(call.replace(name=_PLACEHOLDER.format(n)) for n, call in enumerate(message.calls))
        text, spans = write(message.replace(calls=masked)), []
        for call, placeholder in zip(message.calls, masked, strict=True):
            start, spelled = text.find(placeholder.name), syntax.spell(call.name)
            if start < 0:
                raise CiprError("the chat template leaves out a call")
            spans.append((start, start + len(spelled)))
            text = text.replace(placeholder.name, spelled)

        opening = text.rfind(syntax.opener, 0, spans[0][0])
        if opening < 0:
            raise CiprError(f"the chat template does not open a call with {syntax.opener}")
        opened = opening + len(syntax.opener)
        if not message.content and text[:opening][-1:].isspace():
            # White space that a reply would not have is where the model really decides.
            shared = shared_length(text[:opening], write(message.replace(content="Reply.", calls=())))
            opening = max(shared, len(text[:opening].rstrip()))

        def fork(start: int, options: list[str], end: int) -> _Fork:
            return _Fork(text[:start], options, text[end : end + _FOLLOWING_CHARACTERS])

        spelled_names = [syntax.spell(name) for name in names]
        # The closing character tells `get` from `get_all`.
        tools = (fork(start, [name + text[end] for name in spelled_names], end + 1) for start, end in spans)
        return [fork(opening, [text[opening:opened]], opened), *tools]
