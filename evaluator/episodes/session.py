"""A folder, an environment and the models that play in it, ready to answer what episodes ask."""

import contextlib
import functools
import hashlib
import random
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from ...core.errors import CiprError, suggest
from ...core.jsontext import dumps
from ...core.records import Call, Message
from ...episodes.asking import AGENT, USER, Ask, Asks, Reply, as_job
from ...episodes.records import Task, Trajectory
from ...episodes.registry import donors_of, load_environment, load_tasks
from ...episodes.runner import Perturbation, play, rehearse
from ...support.scheduler import Scheduler
from ...support.storage import write_json
from ...transforms import Canonicalize, Context
from ..clients import Agent, Client, EvalResponse
from ..cost import Spending
from ..requests import EvalRequest
from ..run import resolve_model, trained_with
from ..store import ResponseCache, check_same, lock_folder, unverified
from ..writer import helper_client
from .settings import Episodes
from .store import EPISODES, FORMAT_VERSION, SETTINGS, EpisodesInfo

T = TypeVar("T")


class Work(NamedTuple, Generic[T]):
    asks: Asks[T]
    name: str  # with the task, it names the requests in logs and errors
    task_id: str
    trial: int = 0  # in another trial, the same request is asked again


class Session:
    """Made without touching the folder, so that mistakes in the settings show first."""

    def __init__(self, settings: Episodes, agent: Agent | None = None) -> None:
        self.settings, self.folder = settings, Path(settings.out)
        self.environments = load_environment(settings.data)
        tasks, environment = load_tasks(self.environments), self.environments()
        self.tasks, self.context = _chosen(tasks, settings), Context(random.Random(), donors_of(tasks))
        limits = {"steps": settings.max_steps, "seconds": settings.environment_timeout}
        self.limits = environment.limits.replace(**{key: value for key, value in limits.items() if value})
        # Each such episode may hold a process. There are enough that a slow one stalls no other.
        self._width = max(4, 2 * settings.concurrency) if environment.blocking else sys.maxsize

        trained = trained_with(settings, agent)
        own = trained.canonicalize if trained and settings.names != "stored" else None
        self._adapter = own or (Canonicalize() if settings.names == "canonical" else None)
        provenance, client = resolve_model(settings, agent, trained, self._adapter, SETTINGS)
        self.info = EpisodesInfo(
            asking=provenance.asking,
            endpoint=provenance.endpoint,
            served_weights=provenance.served_weights,
            environment=settings.data,
            environment_version=environment.version,
            user_model=settings.user_model,
            seed=settings.seed,
            trials=settings.trials,
        )
        self.clients: dict[str, Client] = {AGENT: client}
        self.voices = {AGENT: ""}  # these tell a party's responses from another model's in its place
        if settings.user_model:
            self.add_helper(USER, USER, settings.user_model, settings.temperature)
        self._spending = Spending(settings.max_requests)

    def add_helper(self, party: str, role: str, model: str, temperature: float) -> None:
        """The `party` is played by a model at the endpoint of that `role`."""
        self.clients[party] = helper_client(self.settings, role, model, temperature)
        self.voices[party] = dumps([model, getattr(self.settings, f"{role}_extra_body")])

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Start a run in the folder, or go on with the one that is there."""
        path, reuse = self.folder / SETTINGS, self.settings.reuse
        with lock_folder(path, self.info, FORMAT_VERSION, EPISODES) as (earlier, cache), _ending_on_sigterm():
            if cache.has_answers:  # or else a setting that was to blame may be mended
                old, new = ({"ENV": each.environment} for each in (earlier, self.info))
                check_same(self.folder, "episodes", old, new)
                self.info = self.info.after(earlier, self.folder, "episodes", reuse)
                if earlier.user_model and not reuse:
                    raise unverified(self.folder, "a user's endpoint")
            write_json(path, self.info)
            self.cache: ResponseCache = cache
            with self._spending.reported(cache):
                yield

    def play(self, task: Task, perturbation: Perturbation) -> Asks[Trajectory | None]:
        """A model that is served with canonical names gets them last, unless the steps give it labels."""
        if self._adapter:
            steps = [self._adapter if isinstance(step, Canonicalize) else step for step in perturbation.steps]
            steps += [] if self._adapter in steps else [self._adapter]
            perturbation = perturbation.replace(steps=tuple(steps))
        seed, context = self.settings.seed, self.context
        return play(task, self.environments, perturbation, seed=seed, context=context, limits=self.limits)

    def idle(self, task: Task) -> Asks[Trajectory]:
        """The episode of an agent that does nothing."""
        return rehearse(task, self.environments, [], self.limits)

    def run(self, title: str, works: Sequence[Work[T]]) -> list[T]:
        """What each returns. Whatever stops the run, their environments are closed."""
        results: dict[int, T] = {}

        def keeping(number: int) -> Asks[None]:
            results[number] = yield from works[number].asks

        jobs = [
            as_job(keeping(number), functools.partial(self._request, work), _reply)
            for number, work in enumerate(works)
        ]
        scheduler = Scheduler(self.clients, self.cache, self.cache.has_answers, self._spending)
        scheduler.run(title, jobs, len(jobs), width=self._width)
        return [results[number] for number in range(len(works))]

    def _request(self, work: Work[T], ask: Ask) -> EvalRequest:
        if ask.party not in self.clients:
            raise CiprError(
                f"task {work.task_id} needs a model to play the {ask.party}: add --{ask.party}-model"
            )
        sample = ask.sample.replace(messages=(*ask.sample.messages, Message("assistant")))
        turn = len(sample.reference_indices()) - 1
        repeat = f"{self.voices.get(ask.party, ask.party)}{work.trial}"
        return EvalRequest(
            work.name, work.task_id, 0, turn, sample, None, "generate", repeat, client=ask.party
        )


def _reply(response: EvalResponse) -> Reply:
    text = response.text if response.malformed else response.content or ""
    return Reply(
        Message("assistant", text, calls=tuple(Call(*call) for call in response.calls)),
        response.malformed,
        response.error,
        response.overflow,
        response.prompt_tokens,
        response.output_tokens,
        response.cut_off,
    )


def _chosen(tasks: list[Task], settings: Episodes) -> list[Task]:
    ids = [task.id for task in tasks]
    for wanted in settings.task:
        if wanted not in ids:
            raise CiprError(f"{settings.data} has no task {wanted!r}. {suggest(wanted, ids)}")
    by_hash = sorted(set(settings.task or ids), key=lambda each: hashlib.sha256(each.encode()).digest())
    kept = set(by_hash[: settings.limit])
    return [task for task in tasks if task.id in kept]


@contextlib.contextmanager
def _ending_on_sigterm() -> Iterator[None]:
    """As on Ctrl-C, so that environments are closed."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)
            stack.callback(signal.signal, signal.SIGTERM, earlier or signal.SIG_DFL)
        yield
