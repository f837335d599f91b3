"""One sampled response to a reference turn's prompt."""

from dataclasses import dataclass
from typing import Literal, get_args

from ..core.errors import CiprError
from ..core.linking import link_calls
from ..core.notations.base import THINK
from ..core.records import Message, Sample
from ..core.replies import check_abstains
from .policy import Policy
from .vocabulary import Tokens

Flaw = Literal["empty", "cut_off", "malformed", "undeclared"]
FLAWS: tuple[Flaw, ...] = get_args(Flaw)


@dataclass(frozen=True)
class Rollout:
    sample: Sample
    turn: int  # among the sample's reference turns
    text: str  # with a `<think>` that the prompt opened, and without the token that ended it
    reply: Message | None  # None if the text cannot be parsed
    flaw: Flaw | None  # what keeps it out of the KL terms
    notation: str
    thinking: bool

    @classmethod
    def read(cls, policy: Policy, sample: Sample, turn: int, tokens: Tokens) -> "Rollout":
        cut_off = not tokens or tokens[-1] not in policy.stop_tokens
        text = policy.tokenizer.decode(
            list(tokens if cut_off else tokens[:-1]), clean_up_tokenization_spaces=False
        )
        names = {tool.name for tool in sample.tools}
        reply: Message | None
        try:
            reply = policy.parse(str(text), sample.tools)
            check_abstains(reply, names, cut_off)
        except CiprError:
            reply = None
        text = f"{THINK}{text}" if policy.prompter.opens_reasoning else str(text)
        flaws: dict[Flaw, object] = {
            "cut_off": cut_off,
            "malformed": reply is None,
            "empty": reply and not (reply.calls or reply.content),
            "undeclared": reply and any(call.name not in names for call in reply.calls),
        }
        flaw = next((name for name, applies in flaws.items() if applies), None)
        return cls(sample, turn, text, reply, flaw, policy.prompter.syntax.name, policy.prompter.thinking)

    @property
    def reference(self) -> Message:
        return self.sample.messages[self.sample.reference_index(self.turn)]

    @property
    def calls_a_twin(self) -> bool:
        twins = {tool.name for tool in self.sample.tools if tool.origin.role == "twin"}
        return bool(self.reply and any(call.name in twins for call in self.reply.calls))

    def as_sample(self) -> Sample:
        """The conversation with this reply as its last turn."""
        assert self.reply
        calls = tuple(call.replace(id=f"roll{number:05d}") for number, call in enumerate(self.reply.calls))
        history = self.sample.messages[: self.sample.reference_index(self.turn)]
        return link_calls(Sample((*history, self.reply.replace(calls=calls)), self.sample.tools))
