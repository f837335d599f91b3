"""Streaming a dataset's examples through a format and into a folder, which appears whole or not at all."""

import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from ...core.errors import CiprError
from ...core.jsontext import Json, dumps
from ...core.notations import NOTATIONS
from ...core.pairs import Pair
from ...core.records import Sample
from ...support.console import counted, progress
from ...support.storage import write_json
from ..readers.locations import EXPORT_INDEX, ExportIndex
from ..store import Dataset
from .bfcl import Bfcl
from .formats import Example, Exporter, NotExportable, OpenAI, ShareGPT, Trl, Verl

_ROW_GROUP_BYTES = 8 * 2**20


@dataclass
class Outcome:
    folder: str
    examples: int = 0  # = written + left out
    written: int = 0
    files: Counter[str] = field(default_factory=Counter)
    left_out: Counter[str] = field(default_factory=Counter)
    notes: Counter[str] = field(default_factory=Counter)

    def __str__(self) -> str:
        lines = [f"Wrote {self.written:,} of {counted(self.examples, 'example')} to {self.folder}:"]
        lines += [f"{n:9,}  {name}" for name, n in sorted(self.files.items())]
        for heading, counts in (("Left out:", self.left_out), ("Written, with:", self.notes)):
            lines += [heading, *(f"{n:9,}  {what}" for what, n in counts.most_common())] if counts else []
        return "\n".join(lines)


def make_exporter(name: str, notation: str | None, train_on_history: bool) -> Exporter:
    if train_on_history and name not in ("trl", "sharegpt"):
        raise CiprError(f"--train-on-history is only for trl and sharegpt: {name} keeps history apart")
    if notation and name != "verl":
        raise CiprError(f"--notation is only for verl: {name} keeps calls apart from text")
    return {
        "bfcl": Bfcl(),
        "openai": OpenAI(),
        "sharegpt": ShareGPT(train_on_history),
        "trl": Trl(train_on_history),
        "verl": Verl(NOTATIONS[notation or "hermes"]),
    }[name]


def export(
    dataset: Dataset, exporter: Exporter, out: Path, perturbation: str | None, split: str | None, side: str
) -> Outcome:
    name = perturbation or dataset.info.first_config
    splits = [split] if split else list(dataset.config(name).rows)
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise CiprError(f"{out} is in the way: remove it, or give --out a new or empty folder")
    outcome, out = Outcome(str(out)), out.resolve()
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{out.name}-", dir=out.parent) as scratch:
        stage = Path(scratch) / "new"
        _write(_examples(dataset, name, splits, side, exporter.by_turn), exporter, stage, outcome)
        if not outcome.written:
            reasons = "".join(f"\n{n:9,}  {why}" for why, n in outcome.left_out.most_common())
            raise CiprError(f"this format can hold none of the examples:{reasons}")
        exporter.finish(stage, list(outcome.files))
        write_json(stage / EXPORT_INDEX, ExportIndex(files=sorted(outcome.files)))
        stage.replace(out)
    return outcome


def _write(examples: Iterator[Example], exporter: Exporter, folder: Path, outcome: Outcome) -> None:
    writers = {}
    with ExitStack() as stack:
        for example in examples:
            outcome.examples += 1
            notes: set[str] = set()
            try:
                records = exporter.convert(example, notes)
            except NotExportable as reason:
                outcome.left_out[str(reason)] += 1
                continue
            outcome.written += 1
            outcome.notes.update(sorted(notes))
            for name, record in records.items():
                if name not in writers:
                    writers[name] = stack.enter_context(_writer(folder / name, exporter.schema))
                writers[name](record)
                outcome.files[name] += 1


def _examples(
    dataset: Dataset, name: str, splits: list[str], wanted: str, by_turn: bool
) -> Iterator[Example]:
    streams = {split: dataset.rows(name, split) for split in splits}
    with progress("Exporting", sum(dataset.config(name).rows[split] for split in splits)) as advance:
        for split, row in ((split, row) for split, rows in streams.items() for row in rows):
            advance()
            pair = Pair.from_row(row)
            for side, sample in (("canonical", pair.canonical), ("perturbed", pair.perturbed)):
                if wanted not in (side, "both") or (side == "canonical" and row["variant"]):
                    continue  # a sample's variants share their canonical side
                for suffix, part in _turns(sample) if by_turn else [("", sample)]:
                    yield Example(f"{row['id']}/{side}{suffix}", row["source"], split, part)


def _turns(sample: Sample) -> Iterator[tuple[str, Sample]]:
    for turn, index in enumerate(indices := sample.reference_indices()):
        answers = sample.answers if index == indices[-1] else None
        yield f"/{turn}", sample.replace(messages=sample.messages[: index + 1], answers=answers)


@contextmanager
def _writer(path: Path, schema: pa.Schema | None) -> Iterator[Callable[[Json], object]]:
    """Gives a function that appends a record: as Parquet, or with no `schema` as JSON Lines."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if schema is None:
        with path.open("w", encoding="utf-8", newline="\n") as lines:
            yield lambda record: lines.write(dumps(record) + "\n")
        return
    pending: list[Json] = []
    size = 0

    def flush() -> None:
        if pending:  # Arrow makes its JSON type only by a cast
            table.write_table(pa.Table.from_pylist(pending).cast(schema))
        pending.clear()

    def append(record: Json) -> None:
        nonlocal size
        pending.append(record)
        if (size := size + len(dumps(record))) >= _ROW_GROUP_BYTES:
            flush()
            size = 0

    with pq.ParquetWriter(path, schema, compression="zstd") as table:
        yield append
        flush()
