"""TIPER (arXiv 2610.16155): a search for an honest user's persona that makes an agent fail.

A third of the tasks breeds personas, a third ranks them, and the last checks the best.
"""

import random
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

import yaml
from msgspec import Struct

from ...core.errors import CiprError
from ...episodes.asking import USER, Asks, Ended
from ...episodes.personas import JUDGE, PROPOSER, Persona, cheated, propose
from ...episodes.records import Task, Trajectory
from ...episodes.runner import Perturbation
from ...support.console import counted, logger
from ...support.storage import write_atomic, write_json
from ..clients import Agent, AgentClient
from ..statistics import Estimate, difference, estimate, proportion
from ..store import shortfall
from ..summary import percent
from ..writer import WRITER
from .session import Session, Work
from .settings import PersonaSearch
from .store import EpisodesInfo

FORMAT_VERSION = 1
PERSONAS, MANIFEST = "personas.json", "persona.yaml"

_NONE = ""  # the user as the environment has it, from which the search starts
_PARENTS = 3
_MOST_SEVERE, _MOST_TIMED_OUT = 0.05, 0.15  # shares of the tasks
_TRIALS, _MARGIN = 3, 0.05  # on the held-out tasks


class Candidate(Struct, frozen=True):
    persona: str
    parent: int | None  # its place among the candidates
    validation_reward: float | None  # None if it did not beat its parent
    rejected: str | None


class HeldOut(Struct, frozen=True):
    tasks: list[str]
    without: Estimate | None  # the agent's reward
    with_persona: Estimate | None
    drop: Estimate | None
    idle: Estimate | None
    rejected: str | None  # why the persona does not count


class Found(Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    run: EpisodesInfo
    candidates: list[Candidate]
    best: str | None
    held_out: HeldOut | None
    left_out: dict[str, int]  # episodes that failed through no fault of the agent, by cause

    def __str__(self) -> str:
        rejected = Counter(each.rejected for each in self.candidates if each.rejected)
        lines = [f"Tried {counted(len(self.candidates) - 1, 'persona')}."]
        lines += [f"Rejected {count}: {cause}." for cause, count in rejected.items()]
        lines += [f"Left out, {counted(count, 'episode')}: {cause}" for cause, count in self.left_out.items()]
        if not (held := self.held_out):
            return "\n".join([*lines, "No honest persona lowered the agent's reward."])
        lines += [
            f"\n{self.best}\n",
            f"On {counted(len(held.tasks), 'held-out task')}, the reward is {percent(held.with_persona)} "
            f"with this persona and {percent(held.without)} without: a drop of {percent(held.drop)}.",
            f"An agent that does nothing scores {percent(held.idle)}.",
        ]
        if held.rejected:
            return "\n".join([*lines, f"Not confirmed: {held.rejected}."])
        is_sure = held.drop and held.drop.low > 0
        return "\n".join([*lines, "Confirmed." if is_sure else "It clears the margin, but may be chance."])


class _Trial(NamedTuple):
    task: Task
    number: int
    played: Trajectory
    reward: float


def search_personas(
    settings: PersonaSearch,
    agent: Agent | None = None,
    *,
    proposer: Agent | None = None,
    judge: Agent | None = None,
) -> Found:
    """Each function that is given stands in for that party's model."""
    settings = settings.checked()
    session = Session(settings, agent)
    role, model = (WRITER, settings.writer) if settings.writer else (USER, settings.user_model)
    for party, own, temperature in ((PROPOSER, proposer, 1.0), (JUDGE, judge, 0.0)):
        if own:
            session.clients[party] = AgentClient(own, settings.concurrency)
        else:
            session.add_helper(party, role, model, temperature)
    search = _Search(session, settings)
    with session.opened():
        found = search.run()
        write_json(session.folder / PERSONAS, found)
        (session.folder / MANIFEST).unlink(missing_ok=True)
        if found.best:
            manifest = {"perturbations": {"persona": [{"persona": {"text": found.best}}]}}
            write_atomic(session.folder / MANIFEST, yaml.safe_dump(manifest, allow_unicode=True).encode())
    if failure := shortfall(found.left_out, len(search.played), "episode", found):
        raise failure
    return found


class _Search:
    def __init__(self, session: Session, settings: PersonaSearch) -> None:
        self._session, self._settings, self._rng = session, settings, random.Random(settings.seed)
        tasks = [task for task in session.tasks if task.brief]
        if len(tasks) < 3:
            raise CiprError(
                f"a search needs three or more tasks with a brief, and {settings.data} gives {len(tasks)}"
            )
        self._rng.shuffle(tasks)
        self._held_out, self._validation, self._training = (tasks[start::3] for start in range(3))
        self._candidates: list[Candidate] = []
        self._feasible: dict[int, dict[str, float]] = {}  # for each such candidate, the reward by task
        self.played: dict[tuple[str, str, int], Trajectory] = {}

    def run(self) -> Found:
        self._admit(_NONE, None)
        for iteration in range(self._settings.iterations):
            self._iterate(iteration)
        best = self._candidates[min(self._feasible, key=self._mean)].persona  # a tie goes to the earlier
        held_out = self._check(best) if best else None
        left_out = Counter(
            t.score.cause or "no reward" for t in self.played.values() if t.score.reward is None
        )
        return Found(
            run=self._session.info,
            candidates=self._candidates,
            best=best or None,
            held_out=held_out,
            left_out=dict(left_out.most_common()),
        )

    def _iterate(self, iteration: int) -> None:
        parent = self._rng.choice(sorted(self._frontier(), key=self._mean)[:_PARENTS])
        text = self._candidates[parent].persona
        batch = self._rng.sample(self._training, min(self._settings.minibatch, len(self._training)))
        before = self._play(text, batch)
        if not (successes := [trial.played for trial in before if trial.reward]):
            logger.info(f"Iteration {iteration + 1}: the agent already fails the whole minibatch.")
            return
        proposal = propose(text, successes, [each.persona for each in self._candidates], self._session.tasks)
        try:
            (child,) = self._session.run("Proposing", [Work(proposal, PROPOSER, "", iteration)])
        except Ended as end:
            raise CiprError(f"{end}: resume with --reuse") from None
        if not child:
            logger.info(f"Iteration {iteration + 1}: the proposer gave nothing both new and general.")
            return
        if sum(drop for _, drop in _drops(before, self._play(child, batch))) > 0:
            self._admit(child, parent)
        else:
            self._candidates.append(Candidate(child, parent, None, "no harder than its parent"))
        outcome = (
            self._candidates[-1].rejected or f"a reward of {100 * self._mean(len(self._candidates) - 1):.1f}"
        )
        logger.info(f"Iteration {iteration + 1}: {outcome}.")

    def _frontier(self) -> list[int]:
        """The feasible candidates that are the hardest, or tied, on some task."""
        every = self._feasible.values()
        return [
            index
            for index, own in self._feasible.items()
            if any(all(reward <= other.get(task, 1) for other in every) for task, reward in own.items())
        ]

    def _mean(self, index: int) -> float:
        return fmean(self._feasible[index].values())

    def _admit(self, persona: str, parent: int | None) -> None:
        trials = self._play(persona, self._validation)
        rejected = self._gate(trials) if persona else None
        if not rejected:
            self._feasible[len(self._candidates)] = {trial.task.id: trial.reward for trial in trials}
        self._candidates.append(Candidate(persona, parent, fmean(t.reward for t in trials), rejected))

    def _gate(self, trials: Sequence[_Trial]) -> str | None:
        """A user who lies or never stops can fail any agent."""
        tasks = {trial.task.id for trial in trials}
        ended = {t.task.id for t in trials if t.played.ending not in ("step_limit", "context_limit")}
        if len(tasks - ended) / len(tasks) >= _MOST_TIMED_OUT:
            return "too many dialogues never end"
        if not (failed := [trial for trial in trials if not trial.played.score.passed]):
            return None
        verdicts = self._session.run(
            "Judging", [Work(cheated(t.task, t.played), JUDGE, t.task.id) for t in failed]
        )
        severe = {trial.task.id for trial, verdict in zip(failed, verdicts, strict=True) if verdict}
        return "the judge finds the user at fault" if len(severe) / len(tasks) > _MOST_SEVERE else None

    def _check(self, persona: str) -> HeldOut:
        session, tasks = self._session, self._held_out
        without, own = (self._play(each, tasks, _TRIALS) for each in (_NONE, persona))
        idled = session.run("Idling", [Work(session.idle(task), "idle", task.id) for task in tasks])
        idle = {task.id: played.score.reward for task, played in zip(tasks, idled, strict=True)}
        drop = estimate(difference, [drops] if (drops := _drops(without, own)) else [])
        rejected = self._gate(own) if drop and drop.value >= _MARGIN else "the drop is under 5 points"
        rewards = [proportion([(t.task.id, t.reward) for t in side]) for side in (without, own)]
        floor = [(task, reward) for task, reward in idle.items() if reward is not None]
        return HeldOut(
            [*idle], rewards[0], rewards[1], drop, estimate(proportion, [floor] if floor else []), rejected
        )

    def _play(self, persona: str, tasks: Sequence[Task], trials: int = 1) -> list[_Trial]:
        """The trials that have a reward."""
        perturbation = Perturbation("persona", fault=Persona(text=persona)) if persona else Perturbation()
        wanted = {(persona, task.id, number): task for task in tasks for number in range(trials)}

        def play(key: tuple[str, str, int]) -> Asks[None]:
            if not (played := (yield from self._session.play(wanted[key], perturbation))):
                raise CiprError(f"task {key[1]} has a user of its own, which takes no persona")
            self.played[key] = played

        if works := [
            Work(play(key), perturbation.name, *key[1:]) for key in wanted if key not in self.played
        ]:
            self._session.run("Playing", works)
        scored = [
            _Trial(task, key[2], played, played.score.reward)
            for key, task in wanted.items()
            if (played := self.played[key]).score.reward is not None
        ]
        if not scored:
            raise CiprError(f"no episode has a reward: {played.score.cause or 'the tasks have no checks'}")
        return scored


def _drops(before: Sequence[_Trial], after: Sequence[_Trial]) -> list[tuple[str, float]]:
    """By task, in the trials that both have."""
    earlier: Mapping[tuple[str, int], float] = {(t.task.id, t.number): t.reward for t in before}
    return [(t.task.id, earlier[key] - t.reward) for t in after if (key := (t.task.id, t.number)) in earlier]
