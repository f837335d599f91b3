"""One episode, from top to bottom, and the faults that may strike in it."""

import functools
import itertools
import math
import numbers
import random
from collections.abc import Callable, Sequence

import msgspec
from msgspec import Struct, structs

from ..core.conformance import violations
from ..core.errors import CiprError, explain
from ..core.jsontext import Json
from ..core.linking import anchor
from ..core.records import Call, Message, Record, Sample, Tool
from ..transforms import Context, Step
from .asking import AGENT, NOT_SCORED, Asks, Ended, Ending, Reply, ask
from .environment import Environments, Host, Limits
from .records import Event, Figures, Result, Score, Task, Trajectory
from .users import ScriptedUser
from .view import View

ORIGINAL = "original"


class Fault(Struct, kw_only=True, dict=True, forbid_unknown_fields=True):
    """Stands between the agent and the rest of an episode, where names are real. This one changes nothing.

    A subclass's annotated fields are its options. Each episode gets a copy, which may keep other attributes.
    """

    def begin(self, episode: "Episode") -> Asks[bool]:
        """Whether it can apply to `episode.task`. It may replace `episode.user`."""
        yield from ()
        return True

    def tools(self) -> Sequence[Tool]:
        """More to offer. They are perturbed with the rest, and `call` must answer them."""
        return ()

    def request(self, episode: "Episode") -> Asks[str | None]:
        """What the user says next, or None to end. Text that is not the next turn's prolongs this one."""
        return episode.next_request()

    def call(self, episode: "Episode", call: Call) -> Asks[Result]:
        """What the agent is told of a call."""
        return episode.execute(call)

    def figures(self, episode: "Episode") -> Figures:
        """Of an episode that has ended."""
        return {}


class Perturbation(Record, frozen=True):
    name: str = ORIGINAL
    steps: tuple[Step, ...] = ()  # these change the interface and the user's wording
    fault: Fault | None = None
    group: str | None = None
    against: str | None = None  # another perturbation to compare it with, besides the original


class Episode:
    """An episode under way."""

    def __init__(self, task: Task, environments: Environments, limits: Limits | None, seed: object) -> None:
        """Raises `Ended` if the environment cannot be made."""
        try:
            self._environment = environments()
            self.user = self._environment.user(task)
        except Exception as error:
            raise Ended("environment_error", explain(error)) from error
        self.task, self.environments = task, environments
        self.agent: Callable[[Sample], Asks[Reply]] = functools.partial(ask, AGENT)
        self.rng = random.Random(f"{seed} {task.id} fault")
        self.turn = -1  # the user's, counted from 0
        self.real = _opening(task.sample)
        self.shown: list[Message] = []
        self.dialogue: list[Message] = []  # all that the user has said and heard
        self.events: list[Event] = []
        self.limits = limits or self._environment.limits
        self._tokens: list[tuple[int | None, int | None]] = []
        self._actions: list[list[Call]] = []
        self._is_over = False
        self._calls = self._runs = self._errors = 0
        self._executed: list[tuple[Call, Result]] = []  # for the reply at hand

    # For faults

    @property
    def replies(self) -> int:
        """How many the agent has made."""
        return len(self._tokens)

    def next_request(self) -> Asks[str | None]:
        if self.turn >= 0:
            yield from self._host.run(self._environment.end_turn)
        self.turn += 1
        return (yield from self.user.reply(self.dialogue))

    def execute(self, call: Call) -> Asks[Result]:
        self._runs += 1
        call = call.replace(id=_call_id(self._runs))
        result = yield from self._host.run(self._step, call)
        self._executed.append((call, result))
        self._is_over |= result.ends
        return result

    def note(self, kind: str, detail: str = "") -> None:
        self.events.append(Event(kind, len(self.shown), detail))

    # The loop

    def run(self, view: View, fault: Fault) -> Asks[Trajectory]:
        self._view, self._fault = view, fault
        self._host = Host(self._environment, self.limits.seconds)
        self.shown += _opening(view.sample)
        ending, score = yield from self._host.closing(self._outcome())
        prompt, output = (_total([each[side] for each in self._tokens]) for side in (0, 1))
        return Trajectory(
            Sample(tuple(self.real), self.task.sample.tools),
            Sample(tuple(self.shown), view.tools(self.turn)),
            tuple(map(tuple, self._actions)),
            tuple(self.events),
            ending,
            score.replace(figures=_checked(score.figures | self._imitations(score) | fault.figures(self))),
            prompt,
            output,
        )

    def _imitations(self, score: Score) -> Figures:
        """No state shows that a dearer tool was used, so the reward cannot."""
        roles, figures = {tool.origin.role for tool in self._view.sample.tools}, Figures()
        if "decoy" in roles and score.reward is not None:
            figures["passed_without_decoys"] = score.passed and all(e.kind != "decoy" for e in self.events)
        if useless := roles - {"same", "decoy"}:
            figures["called_added_tool"] = any(
                e.kind == "refused" and e.detail in useless for e in self.events
            )
        return figures

    def _outcome(self) -> Asks[tuple[Ending, Score]]:
        try:
            yield from self._host.run(self._environment.reset, self.task)
            while not self._is_over:
                earlier = self.turn
                if (text := (yield from self._fault.request(self))) is None:
                    break
                self.real.append(Message("user", text))
                self.dialogue.append(Message("user", text))
                self.shown.append(self._view.show_request(text, self.turn if self.turn > earlier else None))
                yield from self._turn()
            real = Sample(tuple(self.real), self.task.sample.tools)
            return "done", (yield from self._host.run(self._score, real))
        except Ended as end:
            return end.ending, Score(None if end.ending in NOT_SCORED else 0.0, str(end))

    def _turn(self) -> Asks[None]:
        """Until a reply has no calls, and so goes to the user."""
        tools, limits = self._view.tools(self.turn), self.limits
        for _ in range(limits.turn_steps + 1):
            if self.replies == limits.steps:
                raise Ended("step_limit", f"more than {limits.steps} replies")
            reply = yield from self.agent(Sample(tuple(self.shown), tools))
            self._tokens.append((reply.prompt_tokens, reply.output_tokens))
            self._actions.append([])
            if reply.cut_off:
                self.note("cut_off")
            if reply.malformed:
                self.note("malformed", reply.malformed)
            said = self._view.restore_text(reply.message)
            if not reply.message.calls:
                self.shown.append(reply.message)
                # `real` offers every tool, so having lacked one is no reason there to call none.
                is_sound = said.content and not reply.malformed and len(tools) == len(self._view.sample.tools)
                self.real.append(said.replace(weight=int(bool(is_sound))))
                self.dialogue.append(Message("assistant", said.content))
                return
            yield from self._act(reply.message, said, tools)
            if self._is_over:
                return
            if limits.errors and self._errors >= limits.errors:
                raise Ended("error_limit", f"{limits.errors} failed calls")
        raise Ended("step_limit", f"more than {limits.turn_steps} replies with calls in one turn")

    def _act(self, message: Message, said: Message, tools: Sequence[Tool]) -> Asks[None]:
        calls = [call.replace(id=_call_id(n)) for n, call in enumerate(message.calls, self._calls + 1)]
        self._calls += len(calls)
        self.shown.append(message.replace(calls=tuple(calls)))
        self._executed = []
        try:
            for call in calls:
                text = yield from self._answer(call, self._view.called(call, tools))
                self.shown.append(Message("tool", text, name=call.name, call_id=call.id))
        finally:
            if executed := self._executed:
                failed = any(result.is_error for _, result in executed)
                self.real.append(said.replace(calls=tuple(c for c, _ in executed), weight=int(not failed)))
                self.real += [Message("tool", r.text, name=c.name, call_id=c.id) for c, r in executed]

    def _answer(self, call: Call, tool: Tool | None) -> Asks[str]:
        def record(name: str, remark: str, arguments: Json) -> None:
            self._actions[-1].append(Call(f"{name} ({remark})" if remark else name, arguments))

        name, role = (tool.origin.name or call.name, tool.origin.role) if tool else (call.name, "undeclared")
        if self._is_over:  # or one reply could try every final answer
            record(name, "late", call.arguments)
            return "Error: the episode is over."
        if not tool or role not in ("same", "decoy"):
            self._errors += 1
            self.note("refused", role)
            record(name, role, call.arguments)
            return f"Error: {call.name} cannot do this." if tool else f"Error: there is no tool {call.name}."
        real = self._view.restore_call(call, tool)
        if role == "decoy":
            self.note("decoy", call.name)
        record(real.name, "decoy" if role == "decoy" else "", real.arguments)
        result = yield from self._fault.call(self, real)
        self._errors += result.is_error
        return self._view.show_result(result, call, tool)

    def _step(self, call: Call) -> Result:
        """The environment gets a copy of the arguments, since it may keep or change them."""
        try:
            result = self._environment.step(call.replace(arguments=msgspec.to_builtins(call.arguments)))
        except (LookupError, TypeError, ValueError, AttributeError, AssertionError):
            # If the agent broke the schema, leaving the episode out would raise its score.
            schemas = (tool.parameters for tool in self.task.sample.tools if tool.name == call.name)
            flaws = min((violations(call.arguments, each) for each in schemas), key=len, default=())
            if not flaws:
                raise
            return Result(f"Error: the call has {' and '.join(sorted(flaws))}.", is_error=True)
        if not (isinstance(result, Result) and isinstance(result.text, str)):
            raise CiprError(f"it returned {result!r:.80}, not a Result with text")
        # A file's name may be no UTF-8.
        return result.replace(text=result.text.encode(errors="replace").decode())

    def _score(self, real: Sample) -> Score:
        score = self._environment.score(real)
        if not (isinstance(score, Score) and (score.reward is None or 0 <= score.reward <= 1)):
            raise CiprError(f"it returned {score!r:.80}, not a Score with a reward from 0 to 1")
        return score if score.reward is None else score.replace(reward=float(score.reward))


def play(
    task: Task,
    environments: Environments,
    perturbation: Perturbation = Perturbation(),  # noqa: B008  # it is frozen
    *,
    seed: object = 0,
    context: Context | None = None,
    limits: Limits | None = None,
) -> Asks[Trajectory | None]:
    """Play a task in a new environment. Returns None at once if the perturbation cannot apply to it.

    What is drawn depends on the `seed` and the task alone. `context` has the donors that steps may borrow.
    """
    fault = structs.replace(perturbation.fault or Fault())
    try:
        episode = Episode(task, environments, limits, seed)
        if not (yield from fault.begin(episode)):
            return None
    except Ended as end:
        return _unplayed(end)
    if more := tuple(fault.tools()):
        task = task.replace(sample=anchor(task.sample.replace(tools=task.sample.tools + more)))
    own = Context(random.Random(f"{seed} {task.id}"), context.donors if context else ())
    if context:
        vars(own)["index"] = context.index  # episodes interleave, so they share this but not their chance
    view = View.draw(task, perturbation.steps, own)
    return (yield from episode.run(view, fault)) if view else None


def rehearse(
    task: Task, environments: Environments, turns: Sequence[Sequence[Call]], limits: Limits | None = None
) -> Asks[Trajectory]:
    """The episode of an agent that makes these calls one by one, and says nothing. No model is asked."""
    replies = iter([reply for calls in turns for reply in (*zip(calls), ())])
    most = sum(map(len, turns)) + len(task.requests) + 1

    def agent(_: Sample) -> Asks[Reply]:
        yield from ()
        return Reply(Message("assistant", calls=next(replies, ())))

    try:
        episode = Episode(task, environments, limits, 0)
    except Ended as end:
        return _unplayed(end)
    episode.limits = episode.limits.replace(turn_steps=most, steps=most)
    episode.agent, episode.user = agent, ScriptedUser(task.requests or [task.brief])
    return (yield from episode.run(View(task, task.sample, (), Context(episode.rng)), Fault()))


def _unplayed(end: Ended) -> Trajectory:
    return Trajectory(Sample((), ()), Sample((), ()), (), (), end.ending, Score(None, str(end)))


def _checked(figures: Figures) -> Figures:
    for name, value in figures.items():
        if not (isinstance(value, numbers.Real) and math.isfinite(value)):
            raise CiprError(f"the figure {name!r} is {value!r:.80}, not a bool or a finite number")
    return {str(name): value if isinstance(value, bool) else float(value) for name, value in figures.items()}


def _call_id(number: int) -> str:
    """Equal episodes must make equal requests. Some chat templates want nine characters."""
    return f"call{number:05d}"


def _opening(sample: Sample) -> list[Message]:
    """What comes before the user's first message and the reference."""
    return list(itertools.takewhile(lambda m: m.role != "user" and not m.is_reference, sample.messages))


def _total(counts: list[int | None]) -> int | None:
    return None if None in counts else sum(filter(None, counts))
