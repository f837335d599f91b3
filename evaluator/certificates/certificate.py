"""`certificate.json`: the bounds, and what they do and do not say."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct
from scipy import special

from ...support.console import counted
from ..summary import Health
from .folder import FORMAT_VERSION, Terms, Trial
from .population import Population
from .specifications import Name, Outcome


class Bounds(Struct, frozen=True):
    trials: int
    held: int
    undecided: int
    lower: float
    upper: float


def clopper_pearson(trials: int, held: int, undecided: int, confidence: float) -> Bounds:
    """One-sided and exact. Errors need not strike at random, so each bound assumes its worst of them."""

    def lower(successes: int) -> float:
        return (
            float(special.betaincinv(successes, trials - successes + 1, 1 - confidence)) if successes else 0.0
        )

    return Bounds(trials, held, undecided, lower(held), 1 - lower(trials - held - undecided))


class Finding(Struct, frozen=True, kw_only=True):
    attacked: Bounds
    clean: Bounds
    # Of the trials that failed, by their last round:
    outcomes: dict[Outcome, int]
    failed_in_round: list[int]
    off_the_slate: int  # how often the right tool had not been retrieved


class Certificate(Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    terms: Terms
    confidence: float
    requests: int
    left_out: dict[str, int]  # reference turns that are no requests, by reason
    pool: int
    trained_on: int
    findings: dict[Name, Finding]
    errors: dict[str, int]  # in trials
    selections: Health
    from_templates: int  # added tools

    @property
    def decided(self) -> int:
        return sum(each.attacked.trials - each.attacked.undecided for each in self.findings.values())

    def warnings(self) -> Iterator[str]:
        if self.errors:
            causes = "; ".join(f"{n:,}: {cause}" for cause, n in list(self.errors.items())[:3])
            yield (
                f"An error left {counted(sum(self.errors.values()), 'trial')} undecided ({causes}). They "
                "count as failed in a lower bound, and as held in an upper one. Resuming plays them again."
            )
        yield from self.selections.warnings()
        yield from self.terms.warnings()
        if self.terms.process.generator and self.from_templates:
            missing = counted(self.from_templates, "tool")
            yield f"Templates stood in for {missing} that the generator did not write."
        if self.trained_on:
            yield f"The model was trained on {self.trained_on:,} of these samples."

    def __str__(self) -> str:
        from .wording import certificate_text

        return certificate_text(self)


def summarize(
    terms: Terms,
    trials: Iterable[Trial],
    names: Sequence[Name],
    population: Population,
    confidence: float,
    trained_on: int,
) -> Certificate:
    tallies = {name: _Tally(terms.process.rounds) for name in names}
    errors: Counter[str] = Counter()
    served_by: Counter[str] = Counter()
    selections = cut_off = from_templates = 0
    for trial in trials:
        if trial.specification not in tallies or trial.number >= len(population.drawn):
            continue  # of an earlier, larger run
        tallies[trial.specification].add(trial)
        errors.update(filter(None, [trial.error]))
        for each in filter(None, (trial.clean, *trial.rounds)):
            selections += 1
            cut_off += each.cut_off
            served_by.update(filter(None, [each.served_by]))
            from_templates += sum(tool.from_template for tool in each.added)
    return Certificate(
        terms=terms,
        confidence=confidence,
        requests=population.requests,
        left_out=dict(population.left_out),
        pool=population.names,
        trained_on=trained_on,
        findings={name: tally.finding(confidence) for name, tally in tallies.items()},
        errors=dict(errors.most_common()),
        selections=Health(selections, {}, cut_off, dict(served_by.most_common())),
        from_templates=from_templates,
    )


class _Tally:
    def __init__(self, rounds: int) -> None:
        self._attacked: Counter[bool | None] = Counter()
        self._clean: Counter[bool | None] = Counter()
        self._outcomes: Counter[Outcome] = Counter()
        self._failed_in_round, self._off_the_slate = [0] * rounds, 0

    def add(self, trial: Trial) -> None:
        self._attacked[trial.holds] += 1
        self._clean[trial.clean.holds if trial.clean else None] += 1
        if trial.holds is False:
            self._outcomes[trial.rounds[-1].outcome] += 1
            self._failed_in_round[len(trial.rounds) - 1] += 1
            self._off_the_slate += trial.right not in trial.rounds[-1].slate

    def finding(self, confidence: float) -> Finding:
        attacked, clean = (
            clopper_pearson(counts.total(), counts[True], counts[None], confidence)
            for counts in (self._attacked, self._clean)
        )
        return Finding(
            attacked=attacked,
            clean=clean,
            outcomes=dict(self._outcomes.most_common()),
            failed_in_round=self._failed_in_round,
            off_the_slate=self._off_the_slate,
        )
