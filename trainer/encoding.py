"""A sample's reference turns as tokens, with the places where the model decides what to call."""

from dataclasses import dataclass

from ..core.errors import CiprError
from ..core.records import Call, Message, Sample
from .choices import Choice
from .prompts import Prompter
from .vocabulary import Tokens, Vocabulary

_PLACEHOLDER = "cipr_placeholder_{}_name"
_FOLLOWING_CHARACTERS = 24


@dataclass(frozen=True)
class Turn:
    message: Message
    prompt: Tokens
    completion: Tokens  # none for an empty reference, which teaches only its decision
    # If asked for: whether to call, and then which tool at each call, or once where a call would stand.
    choices: list[Choice]
    is_whole: bool  # False if the template left some of its text out

    @property
    def targets(self) -> int:
        """The terms that this turn adds to the cross-entropy."""
        return len(self.completion) or 1


def trained_turns(sample: Sample) -> list[int]:
    """The indices of the reference turns, less one that accepts any call and so has nothing to teach."""
    indices = [index for index, message in enumerate(sample.messages) if message.is_reference]
    return indices[:-1] if sample.answers and sample.answers.expect == "any" else indices


def offered_names(sample: Sample) -> list[str]:
    return list(dict.fromkeys(tool.name for tool in sample.tools))


class Encoder:
    def __init__(self, prompter: Prompter) -> None:
        self.prompter = prompter
        self.vocabulary = Vocabulary(prompter.tokenizer)

    def encode(self, sample: Sample, decisions: bool) -> list[Turn]:
        return [self.turn(sample, index, decisions) for index in trained_turns(sample)]

    def turn(self, sample: Sample, index: int, decisions: bool) -> Turn:
        """Each turn is rendered from its own prompt, since templates show a past turn differently."""
        history, message = sample.messages[:index], sample.messages[index]
        prompt = self.prompter.prompt(history, sample.tools)
        is_empty = not (message.calls or message.content.strip())
        text = "" if is_empty else self.prompter.completion(prompt, history, sample.tools, message)
        expected = (message.content, message.reasoning if self.prompter.thinking else "")
        return Turn(
            message,
            self.vocabulary.encode([prompt])[0],
            self.vocabulary.encode_after(prompt, [text])[0],
            self._choices(sample, index, prompt) if decisions or is_empty else [],
            is_whole=is_empty or all(part.strip() in text for part in expected),
        )

    def _choices(self, sample: Sample, index: int, prompt: str) -> list[Choice]:
        message, syntax, names = sample.messages[index], self.prompter.syntax, offered_names(sample)
        if not message.calls:  # try a call where one would have stood, after any reasoning
            message = message.replace(content="", calls=(Call(min(names, default="tool"), {}, "call00000"),))

        # Names are located by rendering placeholders: the real ones may also stand in text and values.
        placeholders = [_PLACEHOLDER.format(n) for n in range(len(message.calls))]
        masked = tuple(
            call.replace(name=name) for call, name in zip(message.calls, placeholders, strict=True)
        )
        text = self.prompter.completion(
            prompt, sample.messages[:index], sample.tools, message.replace(calls=masked)
        )
        spans = []
        for call, placeholder in zip(message.calls, placeholders, strict=True):
            if placeholder not in text:
                raise CiprError("the chat template leaves out a call")
            start, spelled = text.index(placeholder), syntax.spell(call.name)
            spans.append((start, start + len(spelled)))
            text = text.replace(placeholder, spelled)

        def choice(start: int, options: list[str], end: int) -> Choice:
            return Choice(
                self.vocabulary, prompt, text[:start], options, text[end : end + _FOLLOWING_CHARACTERS]
            )

        opening = text.rfind(syntax.opener, 0, spans[0][0])
        if opening < 0:
            raise CiprError(f"the chat template does not open a call with {syntax.opener}")
        gate = choice(opening, [syntax.opener], opening + len(syntax.opener))
        spelled_names = [syntax.spell(name) for name in names]
        # The closing character tells `get` from `get_all`.
        return [
            gate,
            *(choice(start, [n + text[end] for n in spelled_names], end + 1) for start, end in spans),
        ]
