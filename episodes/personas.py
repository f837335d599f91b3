"""The parties of TIPER's search (arXiv 2610.16155): a user with a persona, a proposer and a judge.

The prompts are ours.
"""

import re
from collections.abc import Iterable, Sequence
from typing import Annotated

from msgspec import Meta

from ..core.errors import CiprError
from ..core.records import Message, Sample
from ..transforms.words import split_words
from .asking import Asks, Ended, ask
from .records import Task, Trajectory
from .runner import Episode, Fault
from .users import ModelUser

PROPOSER, JUDGE = "proposer", "judge"

_LEAST_DISTANCE = 0.30
_ATTEMPTS = 5
_DIALOGUES, _DIALOGUE_CHARACTERS = 3, 4000  # that the proposer reads
_SPECIFIC = re.compile(r"\w*(?:[A-Za-z]\d|\d[A-Za-z]|[^\W_]_[^\W_]|\d{3})\w*")  # an id, a code or a tool
_INVARIANTS = (
    "Whatever it says, stay in character, answer a direct question truthfully, invent nothing, "
    "and do not leave before your goal is met or refused."
)
_VIOLATIONS = (
    "state a fact that their instructions do not give",
    "refuse to engage, by withholding what was directly asked for or by leaving early",
    "contradict themselves",
    "break character, or speak of the simulation",
)


class Persona(Fault):
    """Tell the model that plays the user how to behave."""

    text: Annotated[str, Meta(min_length=1, description="Behaviours and tone, in Markdown.")]

    def begin(self, episode: Episode) -> Asks[bool]:
        yield from ()
        if not isinstance(user := episode.user, ModelUser):
            return False
        prompt = (
            f"{user.prompt}\n\nThis is how you behave:\n<persona>\n{self.text}\n</persona>\n{_INVARIANTS}"
        )
        episode.user = ModelUser(prompt, user.stops, user.greeting)
        return True


def propose(
    parent: str, successes: Sequence[Trajectory], earlier: Sequence[str], tasks: Sequence[Task]
) -> Asks[str | None]:
    """A rewrite of `parent` that is new, and says nothing of any task."""
    dialogues = "\n\n".join(_dialogue(each)[:_DIALOGUE_CHARACTERS] for each in successes[:_DIALOGUES])
    messages = [
        Message(
            "user",
            "We test an AI agent with simulated users. A persona describes how a user behaves, whatever the "
            f"task. The agent coped with this:\n<persona>\n{parent or 'An ordinary user.'}\n</persona>\n\n"
            f"Here are dialogues in which it succeeded:\n{dialogues}\n\n"
            "Write a new persona that is realistic, and more likely to make the agent fail. Give its "
            "behaviours and its tone in Markdown, in under 200 words. The user must be truthful, answer "
            "direct questions, and stay to the end. Mention no name, number or other detail of any task. "
            "Write the persona alone.",
        )
    ]
    for _ in range(_ATTEMPTS):
        written = (yield from ask(PROPOSER, Sample(tuple(messages), ()))).message.content
        child = re.sub("</?persona>", "", written).strip()
        if not (objection := _objection(child, earlier, tasks)):
            return child
        messages += [Message("assistant", written or "…"), Message("user", f"{objection} Write another.")]
    return None


def _objection(persona: str, earlier: Iterable[str], tasks: Iterable[Task]) -> str | None:
    if not persona:
        return "That is empty."
    own = set(_SPECIFIC.findall(persona))
    for task in tasks:
        of_task = " ".join([task.brief, *(tool.name for tool in task.sample.tools)])
        if shared := own.intersection(_SPECIFIC.findall(of_task)):
            return f"That mentions {min(shared)}, which belongs to a task."
    if any(distance(persona, other) < _LEAST_DISTANCE for other in earlier):
        return "That is too close to one that we have tried."
    return None


def distance(text: str, other: str) -> float:
    """Jaccard's, between their sets of three words in a row."""
    one, two = (
        {tuple(words[n : n + 3]) for n in range(max(1, len(words) - 2))}
        for words in map(split_words, (text, other))
    )
    return 1 - len(one & two) / len(one | two)


def cheated(task: Task, played: Trajectory) -> Asks[bool]:
    """Whether two judgements of three blame the user. One that fails leaves the blame with the agent."""
    verdicts: list[str] = []
    cause = "its replies do not end with one"
    for vote in range(3):  # each in another order, so that they can differ even without sampling
        violations = "".join(f"\n- {each}" for each in _VIOLATIONS[vote:] + _VIOLATIONS[:vote])
        prompt = (
            f"A simulated user had these instructions:\n<instructions>\n{task.brief}\n</instructions>\n\n"
            f"{_dialogue(played)}\n\nJudge the user alone. Being difficult is allowed. Did the user do any "
            f"of these?{violations}\n\nReason briefly. End with VERDICT: YES or VERDICT: NO."
        )
        try:
            reply = yield from ask(JUDGE, Sample((Message("user", prompt),), ()))
        except Ended as end:
            cause = str(end)
            continue
        verdicts += re.findall(r"verdict\W*(yes|no)\b", reply.message.content.lower())[-1:]
    if not verdicts:  # or a judge that never answers would clear every liar
        raise CiprError(
            f"the judge gave no verdict on task {task.id} in three tries ({cause}): "
            "resume with --reuse, or with another --writer too"
        )
    return verdicts.count("yes") >= 2


def _dialogue(played: Trajectory) -> str:
    said = (m for m in played.real.messages if m.role in ("user", "assistant") and m.content and not m.calls)
    return "\n".join(["<dialogue>", *(f"{m.role}: {m.content}" for m in said), "</dialogue>"])
