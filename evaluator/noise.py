"""The noise floor: how far scores move when nothing that matters has changed (arXiv 2608.22331)."""

import dataclasses
import hashlib
import itertools
import random
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import get_args

import numpy as np
from msgspec import Struct

from ..core.errors import CiprError
from ..core.grading import FAILURES, Failure
from ..core.jsontext import dumps
from ..core.protocols.chat_completions import write_tools
from ..support.storage import json_bytes
from ..support.tables import Table
from ..transforms import Context, RewordRequest
from ..transforms.requests import Rewording
from .asking import ask
from .requests import EvalRequest
from .run import Agent, prepare
from .scoring import Result, has_fewer_answers, judge, parquet_bytes, result_of
from .settings import Evaluation, checked
from .statistics import Estimate, Z, proportion
from .store import FORMAT_VERSION, RESULTS, RUN, SUMMARY, RunInfo, open_run, store
from .summary import Health, count_failures, percent, words

_SIZES = (25, 50, 100, 250, 500, 1000, 2500)


class Noise(Struct, frozen=True):
    """Of runs that should agree. Shares and deviations run from 0 to 1."""

    scores: dict[str, float]
    ever_flip: Estimate  # the share of items on which the runs do not all get the same grade
    correlation: float | None  # the mean over pairs of runs; None if no two have both right and wrong items
    # Per item: the SD over items of the difference between two runs.
    item_sd: float  # the root mean square over the pairs
    item_sd_median: float
    # Per score: of the difference between two runs' accuracies.
    score_sd: float  # as observed: the root mean square over the pairs
    standard_errors: dict[int, float]  # as `item_sd` predicts it, for each number of items
    failure_shares: dict[Failure, float]


class Audit(Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    run: RunInfo
    health: Health
    items: int
    items_hash: str
    left_out: int  # further items, which lack an answer in some run
    noise: dict[str, Noise]  # of the reruns, and of the rewordings

    def __str__(self) -> str:
        def table(title: str, heading: str, rows: dict[str, Callable[[Noise], str]]) -> str:
            records = (
                {heading: label} | {arm: cell(n) for arm, n in self.noise.items()}
                for label, cell in rows.items()
            )
            return str(Table.of(title, records))

        def at(size: int) -> Callable[[Noise], str]:
            return lambda noise: (
                f"±{100 * Z * noise.standard_errors[size]:.1f}" if noise.item_sd else "no flip seen"
            )

        def share(failure: Failure) -> Callable[[Noise], str]:
            return lambda noise: f"{100 * noise.failure_shares.get(failure, 0):.1f}"

        measures: dict[str, Callable[[Noise], str]] = {
            "runs": lambda n: str(len(n.scores)),
            "accuracy (%)": lambda n: (
                f"{100 * min(n.scores.values()):.1f} to {100 * max(n.scores.values()):.1f}"
            ),
            "items that ever flip (%)": lambda n: percent(n.ever_flip),
            "correlation between runs": lambda n: (
                "undefined" if n.correlation is None else f"{n.correlation:.3f}"
            ),
            "paired SD per item (points)": lambda n: f"{100 * n.item_sd:.2f}",
            "  in the median pair": lambda n: f"{100 * n.item_sd_median:.2f}",
            "paired SD per score (points)": lambda n: f"{100 * n.score_sd:.2f}",
            "  as the items predict it": lambda n: f"{100 * n.standard_errors[self.items]:.2f}",
        }
        sizes = {f"{size:,}": at(size) for size in self.noise["reruns"].standard_errors}
        failures = {
            words(f): share(f) for f in FAILURES if any(f in n.failure_shares for n in self.noise.values())
        }
        left_out = f", less {self.left_out:,} with errors" if self.left_out else ""
        parts = [
            table(f"Noise floor on {self.items:,} items", "measure", measures),
            table("The gap between two scores that noise alone explains (95%, in points)", "items", sizes),
            table("Shares of the failures (%)", "failure", failures) if failures else "",
            "\n".join(
                [f"Item list: {self.items_hash}{left_out}", *self.health.warnings(), *self.run.warnings()]
            ),
        ]
        return "\n\n".join(filter(None, parts))


def audit(settings: Evaluation, reruns: int = 10, agent: Agent | None = None) -> Audit:
    """Ask the unperturbed side `reruns` times, and once in each of four rewordings."""
    if reruns < 2:
        raise CiprError("--reruns should be at least 2")
    settings = checked(settings)
    folder = Path(settings.out)
    info, trials, respondent = prepare(settings, "audit", agent)
    items = trials.unperturbed()
    arms = {"reruns": [f"rerun-{n}" for n in range(1, reruns + 1)], "rewordings": list(get_args(Rewording))}
    names = list(itertools.chain(*arms.values()))

    def questions(advance: Callable[[], None]) -> Iterator[EvalRequest]:
        for name, item in itertools.product(names, items):
            yield _variant(item, name)
            advance()

    with open_run(folder, info, settings.reuse) as (info, journal):
        if stopped := ask(respondent, journal, questions, len(names) * len(items)):
            raise stopped
        results = [result_of(each, judge(each, journal[each])) for each in questions(lambda: None)]
        health = Health.of(results)
        health.check_answered()
        by_item = [results[place :: len(items)] for place in range(len(items))]
        used = [place for place, row in enumerate(by_item) if all(each.is_scored for each in row)]
        if len(used) < 2:
            raise CiprError("an audit needs at least two items that were answered in every run")
        whole = [dict(zip(names, by_item[place], strict=True)) for place in used]
        found = Audit(
            run=info,
            health=health,
            items=len(whole),
            items_hash=_hash([items[place] for place in used]),
            left_out=len(items) - len(whole),
            noise={
                arm: noise_of({name: [row[name] for row in whole] for name in own})
                for arm, own in arms.items()
            },
        )
        files = {RUN: json_bytes(info), RESULTS: parquet_bytes(results), SUMMARY: json_bytes(found)}
        store(folder, files, health.shortfall(info, found), has_fewer_answers(results, folder))
    return found


def noise_of(runs: dict[str, list[Result]]) -> Noise:
    """Each run has the same items, in the same order."""
    grades = np.array([[result.correct for result in results] for results in runs.values()], float)
    pairs, items = list(itertools.combinations(grades, 2)), grades.shape[1]
    deviations = np.array([np.std(one - other, ddof=1) for one, other in pairs])
    correlations = [np.corrcoef(one, other)[0, 1] for one, other in pairs if one.std() and other.std()]
    item_sd = float(np.sqrt(np.mean(deviations**2)))
    samples = [result.sample_id for result in next(iter(runs.values()))]
    failures = count_failures(itertools.chain(*runs.values()))
    return Noise(
        scores=dict(zip(runs, grades.mean(1).tolist(), strict=True)),
        ever_flip=proportion(list(zip(samples, (grades.min(0) != grades.max(0)).tolist(), strict=True))),
        correlation=float(np.mean(correlations)) if correlations else None,
        item_sd=item_sd,
        item_sd_median=float(np.median(deviations)),
        score_sd=float(np.sqrt(np.mean([np.mean(one - other) ** 2 for one, other in pairs]))),
        standard_errors={size: item_sd / size**0.5 for size in sorted({*_SIZES, items})},
        failure_shares={failure: count / sum(failures.values()) for failure, count in failures.items()},
    )


def _hash(items: list[EvalRequest]) -> str:
    frozen = [
        [item.turn, item.sample.replace(tools=(), notes=frozenset()), write_tools(item.sample.tools)]
        for item in items
    ]
    return hashlib.sha256(dumps(frozen).encode()).hexdigest()


def _variant(item: EvalRequest, run: str) -> EvalRequest:
    """Where a rewording changes nothing, the item is asked again as it is."""
    reworded = None
    if run in get_args(Rewording):
        reworded = RewordRequest(variant=run).apply(item.sample, Context(random.Random(0)))  # type: ignore[arg-type]
    return dataclasses.replace(item, perturbation=run, repeat=run, sample=reworded or item.sample)
