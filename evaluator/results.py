"""`results.parquet`: a row for each graded turn."""

from pathlib import Path
from typing import get_args

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq
from msgspec import Struct

from ..core.errors import CiprError
from ..core.grading import Failure, expectation
from .folder import RESULTS
from .trials import Question
from .verdicts import Verdict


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


def result_of(question: Question, verdict: Verdict) -> Result:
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
        from ..trainer.losses import consistency_kl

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
