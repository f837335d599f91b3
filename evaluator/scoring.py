"""What an output amounts to: its grade, and its action in terms that both interfaces share."""

import math
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq
from msgspec import Struct

from ..core.errors import CiprError
from ..core.grading import Failure, Grade, accepted_calls, expectation, grade, misdirected
from ..core.jsontext import dumps, spaced
from ..core.linking import best_fit
from ..core.records import ArgumentPath, Call, Sample, Tool
from ..core.schema import declared
from ..support.imports import require_extra
from .clients import Choice, EvalResponse
from .requests import EvalRequest
from .store import RESULTS

if TYPE_CHECKING:
    from ..policy.scoring import ActionDistribution


@dataclass(frozen=True)
class Verdict:
    """With an error, there is nothing but the output. A malformed output has a grade, but no action."""

    output: EvalResponse
    grade: Grade | None = None
    calls: bool | None = None
    answer: str = ""  # the action, to be read
    tools: Counter[str] | None = None
    arguments: Counter[str] | None = None
    actions: "ActionDistribution | None" = field(default=None, repr=False)


def judge(question: EvalRequest, output: EvalResponse) -> Verdict:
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


def _judge_choice(question: EvalRequest, output: EvalResponse, choice: Choice) -> Verdict:
    """A turn that should call is judged on its tools, given that it calls. Any other, on the gate."""
    require_extra("train", "--mode choice")
    import torch

    from ..policy.scoring import fold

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


def _grade_picks(picks: list[str], question: EvalRequest, shown: Sample) -> Grade:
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


class Result(Struct, frozen=True, kw_only=True):
    perturbation: str
    sample_id: str
    variant: int
    turn: int
    call_expected: bool
    correct: bool | None  # None with an error
    failure: Failure | None
    detail: str
    error: str | None
    output: str
    answer: str
    called: bool | None
    cut_off: bool
    served_by: str | None
    prompt_tokens: int | None
    output_tokens: int | None
    twin_mass: float | None
    # The rest compares with the unperturbed side, where both sides were answered.
    baseline: str | None = None
    baseline_correct: bool | None = None
    same_tool: bool | None = None
    same_arguments: bool | None = None
    kl: float | None = None
    # With repair, all the above is of the reply after it. These tell of the first reply, and of the control.
    first_correct: bool | None = None
    repair_requests: int | None = None
    repair_tokens: int | None = None
    retry_correct: bool | None = None
    retry_requests: int | None = None
    retry_tokens: int | None = None
    followup_error: str | None = None

    @property
    def drop(self) -> int | None:
        return bool(self.baseline_correct) - bool(self.correct) if self.baseline else None

    @property
    def is_scored(self) -> bool:
        return self.correct is not None and (self.baseline is None or self.baseline_correct is not None)


def _column_type(annotation: object) -> pa.DataType:
    kinds = (annotation, *get_args(annotation))
    columns = {bool: pa.bool_(), int: pa.int32(), float: pa.float64()}
    return next((column for kind, column in columns.items() if kind in kinds), pa.string())


_SCHEMA = pa.schema((field.name, _column_type(field.type)) for field in msgspec.structs.fields(Result))


def result_of(question: EvalRequest, verdict: Verdict) -> Result:
    output, grade = verdict.output, verdict.grade
    has_twins = any(tool.origin.role == "twin" for tool in question.sample.tools)
    return Result(
        perturbation=question.perturbation,
        sample_id=question.sample_id,
        variant=question.variant,
        turn=question.turn,
        call_expected=expectation(question.sample, question.turn) != "none",
        correct=grade.correct if grade else None,
        failure=grade.failure if grade else None,
        detail=grade.detail if grade else "",
        error=output.error,
        output=output.text,
        answer=verdict.answer,
        called=verdict.calls,
        cut_off=output.cut_off,
        served_by=output.served_by,
        prompt_tokens=output.prompt_tokens,
        output_tokens=output.output_tokens,
        twin_mass=verdict.actions.twin_mass.item() if verdict.actions and has_twins else None,
    )


def compared(result: Result, after: Verdict, baseline: str, before: Verdict) -> Result:
    """Malformed output agrees with nothing, not even with itself."""
    if not (after.grade and before.grade):
        return msgspec.structs.replace(result, baseline=baseline)
    same_tool = after.tools is not None and after.tools == before.tools
    same_arguments, kl = same_tool and after.arguments == before.arguments, None
    if after.actions and before.actions:
        from ..policy.scoring import consistency_kl

        kl = consistency_kl(after.actions, before.actions).item()
    return msgspec.structs.replace(
        result,
        baseline=baseline,
        baseline_correct=before.grade.correct,
        same_tool=same_tool,
        same_arguments=same_arguments if kl is None else None,
        kl=kl,
    )


def parquet_bytes(results: list[Result]) -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(msgspec.to_builtins(results), _SCHEMA), sink, compression="zstd")
    return bytes(sink.getvalue())


def has_fewer_answers(results: list[Result], folder: Path) -> bool:
    """Than the results in `folder`."""
    try:
        return sum(not each.error for each in results) < sum(not each.error for each in read_results(folder))
    except CiprError:
        return False


def read_results(folder: Path) -> list[Result]:
    try:
        return msgspec.convert(pq.read_table(folder / RESULTS).to_pylist(), list[Result])
    except (OSError, pa.ArrowException, msgspec.ValidationError):
        raise CiprError(
            f"{folder / RESULTS} is missing or damaged. Run: cipr-eval regrade {folder}"
        ) from None
