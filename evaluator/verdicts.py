"""What an output amounts to: its grade, and its action in terms that both interfaces share."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ..core.grading import Grade, accepted_calls, expectation, grade, misdirected
from ..core.jsontext import dumps, spaced
from ..core.linking import best_fit
from ..core.records import ArgumentPath, Call, Sample, Tool
from ..core.schema import declared
from ..support.imports import require_extra
from .outputs import Choice, Output
from .trials import Question

if TYPE_CHECKING:
    from ..trainer import ActionDistribution


@dataclass(frozen=True)
class Verdict:
    """With an error, there is nothing but the output. A malformed output has a grade, but no action."""

    output: Output
    grade: Grade | None = None
    calls: bool | None = None
    answer: str = ""  # the action, to be read
    tools: Counter[str] | None = None
    arguments: Counter[str] | None = None
    actions: "ActionDistribution | None" = field(default=None, repr=False)


def judge(question: Question, output: Output) -> Verdict:
    if output.error:
        return Verdict(output)
    if output.choice:
        return _judge_choice(question, output, output.choice)
    if not output.reply:
        return Verdict(output, Grade("malformed_output", output.malformed or ""), calls=False)
    sample, reply = question.sample, question.restore(output.reply)
    # A tool's place is taken before restoring, since two tools may share a real name.
    tools = [_called(call, question.with_roles) for call in output.reply.calls]
    identities = [_identity(tool, call.name) for tool, call in zip(tools, reply.calls, strict=True)]
    arguments = (
        dumps([identity, _in_source_names(call.arguments, _called(call, sample))])
        for identity, call in zip(identities, reply.calls, strict=True)
    )
    grades = [grade(sample, reply, question.turn)]
    if expectation(sample, question.turn) == "calls":  # a duplicate's own label comes back as the right name
        grades += [
            misdirected(t.name, question.with_roles) for t in tools if t and t.origin.role == "duplicate"
        ]
    return Verdict(
        output,
        min(grades, key=lambda each: each.progress),
        calls=bool(reply.calls),
        answer="\n".join(f"{call.name}({spaced(call.arguments)})" for call in reply.calls),
        tools=Counter(identities),
        arguments=Counter(arguments),
    )


def _judge_choice(question: Question, output: Output, choice: Choice) -> Verdict:
    """A turn that should call is judged on its tools, given that it calls. Any other, on the gate."""
    require_extra("train", "--mode choice")
    import torch

    from ..trainer.actions import fold

    shown = question.with_roles
    actions = fold(shown, torch.tensor(choice.gate), torch.tensor(choice.names))
    offered = list(actions.offered)
    picks = [offered[row.index(max(row[:-1]))] for row in choice.names] if offered else []
    calls, expected = choice.gate[0] > choice.gate[1], expectation(question.sample, question.turn)
    if expected == "calls":
        verdict = _grade_picks(picks, question, shown)
    else:
        picks = picks if calls else []
        verdict = Grade() if calls == (expected == "any") else Grade("needless_call" if calls else "no_call")
    likeliest = ", ".join(
        f"{name} ({math.exp(max(row[:-1])):.0%})" for name, row in zip(picks, choice.names, strict=False)
    )
    return Verdict(
        output,
        verdict,
        calls,
        answer=f"calls with probability {math.exp(choice.gate[0]):.0%}{': ' if picks else ''}{likeliest}",
        tools=Counter(_identity(_called(Call(name, {}), shown), name) for name in picks),
        actions=actions,
    )


def _grade_picks(picks: list[str], question: Question, shown: Sample) -> Grade:
    """At each call, the likeliest tool must be one that the reference has yet to call."""
    sample, names = question.sample, {target: tool.name for target, tool in shown.targets().items()}
    reference = sample.messages[sample.reference_index(question.turn)].calls
    first = [call for calls in accepted_calls(sample, question.turn) for call in calls]
    for place, pick in enumerate(picks):
        if pick not in (names.get(call.target) for call in (reference[place:] if place else first)):
            return misdirected(pick, shown)
    return Grade() if picks else Grade("unknown_tool", "no tool is on offer")


def _called(call: Call, sample: Sample) -> Tool | None:
    """A name that a right tool bears means that tool."""
    namesakes = [tool for tool in sample.tools if tool.name == call.name]
    right = [tool for tool in namesakes if tool.origin.role == "same"]
    return best_fit(call, right or namesakes) if namesakes else None


def _identity(tool: Tool | None, name: str) -> str:
    return dumps([tool.origin.role, tool.origin.position] if tool else [name])


def _in_source_names(arguments: Any, tool: Tool | None) -> Any:
    """In a fixed order, and less any argument that only this interface has."""
    sources = tool.origin.arguments if tool else {}
    added = set(declared(tool.parameters)) - sources.keys() if tool else set()

    def translated(value: Any, path: ArgumentPath) -> Any:
        if isinstance(value, dict):
            paths = [(*path, key) for key in value if (*path, key) not in added]
            entries = {dumps(sources.get(p) or p[-1]): translated(value[p[-1]], p) for p in paths}
            return dict(sorted(entries.items()))
        if isinstance(value, list):
            return [translated(item, path) for item in value]
        return int(value) if isinstance(value, float) and value.is_integer() else value

    return translated(arguments, ())
