"""A certification on disk: its terms, and every trial as it ends."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec import Struct, structs

from ...support.storage import atomic_path, write_json
from ..clients import GenerationSettings
from ..store import Asked, ResponseCache, check_same, claim, read_lines, unverified
from .specifications import Name, Outcome

FORMAT_VERSION = 2
TERMS, TRIALS, CERTIFICATE = "terms.json", "trials.jsonl", "certificate.json"


class Process(Struct, frozen=True, kw_only=True):
    """All that shapes a trial, apart from the model that selects."""

    data: str  # a hash of the rows
    split: str
    limit: int | None
    seed: int
    rounds: int
    added: int
    top: int
    retriever: str
    retriever_weights: str | None = None  # of a model that embeds. Version 1 did not keep it.
    force_inclusion: bool
    ascii_only: bool  # whether look-alike names keep to what APIs accept
    generator: GenerationSettings | None


class Terms(Asked, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    generator_endpoint: str | None
    process: Process


class Addition(Struct, frozen=True):
    name: str
    description: str
    parameters_of: str
    from_template: bool


class Round(Struct, frozen=True, kw_only=True):
    added: list[Addition]
    slate: list[str]
    chosen: list[str]
    outcome: Outcome
    holds: bool
    output: str  # its key in the journal
    cut_off: bool
    served_by: str | None


class Trial(Struct, frozen=True, kw_only=True):
    specification: Name
    number: int
    sample_id: str
    turn: int
    right: str
    holds: bool | None  # None with an error
    error: str | None
    clean: Round | None
    rounds: list[Round]  # up to the first in which the specification does not hold


class TrialLog:
    def __init__(self, path: Path) -> None:
        self._path = path
        path.touch()

    def __iter__(self) -> Iterator[Trial]:
        with self._path.open("rb") as file:
            yield from read_lines(file, Trial)

    def add(self, trial: Trial) -> None:
        with self._path.open("ab") as file:
            file.write(msgspec.json.encode(trial) + b"\n")

    def keep_decided(self) -> set[tuple[Name, int]]:
        """Leave one line for each trial that came to an end, and return which they are."""
        decided: set[tuple[Name, int]] = set()
        with atomic_path(self._path) as partial, partial.open("wb") as file:
            for trial in self:
                if trial.holds is not None and (trial.specification, trial.number) not in decided:
                    decided.add((trial.specification, trial.number))
                    file.write(msgspec.json.encode(trial) + b"\n")
        return decided


@contextlib.contextmanager
def open_folder(folder: Path, terms: Terms, reuse: bool) -> Iterator[tuple[Terms, ResponseCache, TrialLog]]:
    """Start a certification in `folder`, or go on with the one that is there."""
    with claim(folder / TERMS, terms, FORMAT_VERSION, CERTIFICATE) as (earlier, journal):
        log, old, new = TrialLog(folder / TRIALS), earlier.process, terms.process
        # A setting that has produced nothing yet may be mended.
        if has_trials := any(trial.holds is not None for trial in log):
            known = {
                key: value
                for key, value in structs.asdict(old).items()
                if value or key != "retriever_weights"
            }
            check_same(folder, "trials", known, structs.asdict(new))
        if has_trials or journal.has_answers:
            terms = terms.after(earlier, folder, "trials", reuse)
            if old.generator and not reuse:
                raise unverified(folder, "a generator's endpoint")
        if has_trials and new.retriever_weights != old.retriever_weights and not reuse:
            raise unverified(folder, "a retriever")
        write_json(folder / TERMS, terms)
        yield terms, journal, log
