"""A run of episodes, from top to bottom: play those that are not finished, then sum up and report."""

import hashlib
from collections import Counter

from ...core.errors import CiprError, explain
from ...episodes.asking import NOT_SCORED, Asks
from ...episodes.records import Task
from ...episodes.registry import own_code
from ...episodes.runner import Perturbation
from ...support.console import counted, logger
from ...support.storage import json_bytes, write_atomic
from ..clients import Agent
from ..store import REPORT, SUMMARY, shortfall
from .perturbations import choose_perturbations
from .report import episodes_page
from .session import Session, Work
from .settings import Episodes
from .store import EPISODES, JOURNAL, PASSING, Journal, Played, Row, rows_in, write_episodes, write_passing
from .summary import EpisodeSummary, summarize

_IDLE = Perturbation("(idle)")  # no name that a manifest may give
_HOPELESS = 16  # failures of an environment that has never worked, after which no more is played


def play_episodes(settings: Episodes, agent: Agent | None = None) -> EpisodeSummary:
    """Play an environment's tasks, as they are and perturbed, or resume doing so.

    An `agent` stands in for the model: a plain or async function from a request to its reply.
    """
    settings = settings.checked()
    perturbations, code = choose_perturbations(settings.perturbation, settings.manifest)
    session = Session(settings, agent)
    if settings.trials > 1 and not (settings.temperature or agent):
        logger.warning("at --temperature 0, trials will differ little or not at all")
    names = ", ".join(each.name for each in perturbations[:8]) + ", …" * (len(perturbations) > 8)
    logger.info(f"Playing {counted(len(session.tasks), 'task')} of {settings.data}: {names}.")
    with session.opened(), (session.folder / JOURNAL).open("a+b") as file:
        run = _Run(session, perturbations, Journal(file), code)
        try:
            run.play()
        except CiprError as stopped:
            return run.finish(stopped)
        return run.finish(None)


class _Run:
    def __init__(
        self, session: Session, perturbations: list[Perturbation], journal: Journal, code: dict[str, str]
    ) -> None:
        self._session, self._perturbations, self._journal = session, perturbations, journal
        settings = session.settings
        text = own_code(settings.data)
        terms = [session.info.asking.identity(), session.info.environment_version, session.voices]
        self._terms = _digest(
            terms, text, code, settings.seed, session.limits.replace(seconds=0), session.context.donors
        )
        self._played: dict[str, Played | None] = {}  # by key, in the order of the tasks
        self._keys: dict[str, str] = {}  # each episode's perturbation
        self._failures, self._has_worked = 0, False

    def play(self) -> None:
        session, settings, works = self._session, self._session.settings, []
        plan = [
            (each, _digest(each), trial) for trial in range(settings.trials) for each in self._perturbations
        ]
        for task in session.tasks:
            of_task = _digest(self._terms, task.replace(read_only=sorted(task.read_only)))
            for perturbation, digest, trial in [*plan, (_IDLE, "", 0)]:
                key = _digest(of_task, digest, trial)
                self._keys[key] = perturbation.name
                # Without --reuse the environment may have changed, so only the responses are kept.
                if settings.reuse and key in self._journal.finished:
                    self._played[key] = self._journal.finished[key]
                else:
                    works.append(
                        Work(self._play(key, task, perturbation, trial), perturbation.name, task.id, trial)
                    )
        session.run("Playing", works)

    def _play(self, key: str, task: Task, perturbation: Perturbation, trial: int) -> Asks[None]:
        session = self._session
        try:
            played = yield from (
                session.idle(task) if perturbation is _IDLE else session.play(task, perturbation)
            )
        except Exception as error:  # it may lie in a user's own step, fault or user
            raise CiprError(f"{perturbation.name}, task {task.id}: {explain(error)}") from error
        row = Row.of(task.id, perturbation.name, trial, played) if played else None
        self._played[key] = self._journal.add(key, row)
        if played and played.ending.startswith("environment"):
            self._failures += 1
            if self._failures == _HOPELESS and not self._has_worked:
                raise CiprError(
                    f"the environment failed in the first {_HOPELESS} episodes: {played.score.cause}"
                )
        elif played:
            self._has_worked = True

    def finish(self, stopped: CiprError | None) -> EpisodeSummary:
        """`stopped` is what ended the playing early. It is raised once the episodes so far are stored."""
        session, journal, folder = self._session, self._journal, self._session.folder
        ended = [(self._played[key], name) for key, name in self._keys.items() if key in self._played]
        played = [each for each, name in ended if each and name != _IDLE.name]
        idle = [each.outcome for each, name in ended if each and name == _IDLE.name]
        missing = Counter(each.outcome.cause for each in played if each.outcome.ending in NOT_SCORED)
        if missing.total() == len(played):
            raise stopped or CiprError(f"no episode came to an end: {max(missing, key=missing.__getitem__)}")
        if stopped and (folder / EPISODES).exists() and rows_in(folder / EPISODES) > len(played):
            raise CiprError(f"{stopped}. The earlier results in {folder} are kept")

        skipped = Counter(name for each, name in ended if not each)
        unplayed = sum(name != _IDLE.name for key, name in self._keys.items() if key not in self._played)
        # After a fault, the true results may not account for what the agent did.
        faultless = {each.name for each in self._perturbations if not each.fault}
        passing = (each for each in played if each.outcome.passed and each.outcome.perturbation in faultless)
        collected = write_passing(folder / PASSING, map(journal.row, passing))
        outcomes = [each.outcome for each in played]
        summary = summarize(session.info, self._perturbations, outcomes, idle, skipped, unplayed, collected)
        write_episodes(folder / EPISODES, map(journal.row, played))
        write_atomic(folder / SUMMARY, json_bytes(summary))
        write_atomic(folder / REPORT, episodes_page(summary, played, journal).encode())
        if failure := stopped or shortfall(missing, len(played), "episode", summary):
            raise failure
        return summary


def _digest(*parts: object) -> str:
    """By `repr`, which tells a step's class as well as its options."""
    return hashlib.sha256(repr(parts).encode(errors="replace")).hexdigest()[:32]
