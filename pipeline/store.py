"""A built dataset on disk: Parquet shards, and `build.json`, which lists them."""

import functools
import hashlib
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock
from msgspec import Meta, Struct

from ..core.errors import CiprError, suggest
from ..core.jsontext import Json
from ..core.pairs import Pair
from ..core.renaming import with_real_names
from ..support.console import without_credentials
from ..support.imports import require_package
from ..support.storage import Storage, atomic_path, cache_folder, is_url, read_versioned, sha256
from ..transforms import Canonicalize

if TYPE_CHECKING:
    import datasets
    import polars

FORMAT_VERSION = 2
INDEX, CARD, REJECTS = "build.json", "README.md", "rejects.jsonl"
REPEAT = "an exact repeat of an earlier record"
SHARD_PATH = re.compile(r"^data/[\w-]+/\w+-\d{5,}-[0-9a-f]{12}\.parquet$")

# JSON is stored as plain strings: no nested or JSON type comes back exact from every reader.
_SIDES = [f"{side}{part}" for part in ("messages", "tools", "answers") for side in ("", "perturbed_")]
_NAMES = [(side, pa.string()) for side in ("original", "canonical", "perturbed")]
_ALIGNED_TOOL = pa.struct(
    [
        *_NAMES,
        ("canonical_index", pa.int32()),
        ("role", pa.string()),
        ("arguments", pa.list_(pa.struct(_NAMES))),
    ]
)
SCHEMA = pa.schema(
    [
        *((name, pa.string()) for name in ("id", "sample_id", "source", "source_id")),
        ("variant", pa.int32()),
        *((name, pa.string()) for name in _SIDES),
        ("alignment", pa.list_(_ALIGNED_TOOL)),
        ("skipped", pa.list_(pa.string())),
        ("meta", pa.string()),
    ]
)


class Shard(Struct, frozen=True):
    path: Annotated[str, Meta(pattern=SHARD_PATH.pattern)]
    perturbation: str
    split: str
    rows: int
    sha256: Annotated[str, Meta(pattern="^[0-9a-f]{64}$")]


class InputFile(Struct, frozen=True):
    path: str
    source: str
    format: str
    records: int
    sha256: str
    companions: dict[str, str]  # the hashes of the files read with it


class Config(Struct, frozen=True):
    """What was built for one perturbation."""

    group: str | None
    canonicalize: Canonicalize | None
    rows: dict[str, int]  # by split
    skipped_steps: dict[str, int]  # in how many rows, with the steps of `prepare`


class Counts(Struct, frozen=True):
    records: int  # = samples + rejects + filtered
    samples: int
    rejects: int
    repeats: int
    reject_reasons: dict[str, int]
    notes: dict[str, int]  # how many samples were imperfect, or changed, in each way
    filtered: dict[str, int] = {}  # by the key of the manifest that asked, or what became of a trace's spans
    skipped_in_prepare: dict[str, int] = {}  # in how many samples each of its steps could not apply

    def sample_notes(self) -> dict[str, int]:
        """What was irregular in the samples, whichever perturbation they then went through."""
        skipped = {f"{step} skipped in `prepare`": n for step, n in self.skipped_in_prepare.items()}
        return skipped | self.notes


class Keys(Struct, frozen=True):
    """By these a later build knows what it need not do again."""

    configs: dict[str, str]
    rejects: str  # the hash of the file


class RecordedSource(Struct):
    path: str | list[str] | None = None
    name: str | None = None
    license: str | None = None
    citation: str | None = None
    synthetic: Any = None
    tools: str | list[str] | None = None

    @property
    def is_synthetic(self) -> bool:
        return self.synthetic not in (None, False)  # an empty map asks for the defaults


class RecordedPerturbation(Struct):
    steps: list[Json]


class RecordedManifest(Struct):
    """What is needed of the manifest in `build.json`. Parsing it as a real one would run the user's code."""

    sources: list[RecordedSource]
    prepare: list[Json]
    perturbations: dict[str, RecordedPerturbation]
    variants: int

    def step_names(self, perturbation: str) -> list[str]:
        steps = self.perturbations.get(perturbation, RecordedPerturbation([])).steps
        return [name for step in steps for name in step]


class BuildInfo(Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    cipr_version: str
    manifest: Json
    limit: int | None
    counts: Counts
    configs: dict[str, Config]
    inputs: list[InputFile]
    skipped_files: dict[str, str]
    shards: list[Shard]
    code: dict[str, str] = {}  # the text of the user's own files that the manifest names. It is never run.
    keys: Keys | None = None
    card: str | None = None  # its hash as it was written, by which an edit is known. From version 2.

    @property
    def first_config(self) -> str:
        """The one that is read where none is named. Every config has every sample."""
        return next(iter(self.configs))

    def recorded_manifest(self) -> RecordedManifest:
        try:
            return msgspec.convert(self.manifest, RecordedManifest)
        except msgspec.ValidationError as error:
            raise CiprError(f"the manifest in {INDEX} is damaged: {error}") from None

    def own_skips(self, perturbation: str) -> dict[str, int]:
        """In how many rows each of a perturbation's own steps could not apply."""
        variants, in_prepare = self.recorded_manifest().variants, self.counts.skipped_in_prepare
        skipped = self.configs[perturbation].skipped_steps
        own = {step: rows - variants * in_prepare.get(step, 0) for step, rows in skipped.items()}
        return {step: rows for step, rows in own.items() if rows}


class Dataset:
    """A built dataset, read through `build.json` so that it is never half of a rebuild."""

    def __init__(self, folder: str | Path, fetch: Callable[[str], object] | None = None) -> None:
        """`fetch` is given the path of a shard that is missing from the folder, to put it there."""
        self.folder, self._fetch = Path(folder), fetch
        self._given = str(folder)
        if is_url(folder):
            storage = Storage(folder)
            self.folder, self._fetch = storage.mirror, storage.download
            if not storage.exists(INDEX):  # the mirror may still hold an old one
                raise _not_built(folder)
            for name in filter(storage.exists, (INDEX, CARD, REJECTS)):
                storage.download(name)
        if not (self.folder / INDEX).is_file():
            raise _not_built(folder)
        self.info = read_versioned(self.folder / INDEX, BuildInfo, FORMAT_VERSION)

    def __str__(self) -> str:
        return without_credentials(self._given)

    @property
    def location(self) -> str:
        """Opens it again from anywhere, unless its URL held a credential."""
        return str(self) if is_url(self._given) else str(self.folder.resolve())

    def file(self, shard: Shard) -> Path:
        """Where a shard is, once it has been fetched if it must be."""
        if self._fetch and not (self.folder / shard.path).is_file():
            self._fetch(shard.path)
        return self.folder / shard.path

    @property
    def hash(self) -> str:
        """Identifies the rows, wherever and whenever they were built."""
        return hashlib.sha256(msgspec.json.encode(self.info.shards)).hexdigest()

    def config(self, perturbation: str) -> Config:
        if perturbation not in self.info.configs:
            advice = suggest(perturbation, self.info.configs)
            raise CiprError(f"{self} has no perturbation {perturbation!r}. {advice}")
        return self.info.configs[perturbation]

    def to_arrow(self, perturbation: str | None = None, split: str | None = None) -> pa.Table:
        """By default the first perturbation, and the split `train` or else the only one."""
        perturbation = perturbation or self.info.first_config
        splits = self.config(perturbation).rows
        return self.table(perturbation, split or (min(splits) if len(splits) == 1 else "train"))

    def to_polars(self, perturbation: str | None = None, split: str | None = None) -> "polars.DataFrame":
        """The rows of `to_arrow`."""
        require_package("polars", "to_polars")
        import polars

        return polars.DataFrame(self.to_arrow(perturbation, split))

    def to_hf(self, perturbation: str | None = None, split: str | None = None) -> "datasets.Dataset":
        """The rows of `to_arrow`."""
        require_package("datasets", "to_hf")
        import datasets

        # Given none, it would make a fingerprint by hashing all the rows.
        fingerprint = hashlib.sha256(f"{self.hash} {perturbation} {split}".encode()).hexdigest()[:16]
        return datasets.Dataset(self.to_arrow(perturbation, split), fingerprint=fingerprint)

    def table(self, perturbation: str, split: str) -> pa.Table:
        return pa.Table.from_batches(self._batches(perturbation, split), SCHEMA)

    def rows(self, perturbation: str, split: str) -> Iterator[Json]:
        """Streams the rows. `Pair.from_row` decodes one."""
        return (row for batch in self._batches(perturbation, split) for row in batch.to_pylist())

    def fingerprints(self, row: Json) -> set[str]:
        """Know a row's sample in any other build: by what is said in it, and by its place in its file."""
        source, _, number = row["sample_id"].rpartition(":")
        messages = with_real_names(Pair.from_row(row).canonical).messages
        said = [(m.content * (m.role == "user"), [(c.name, c.arguments) for c in m.calls]) for m in messages]
        marks = said, (self._file_hashes[source], number)
        return {hashlib.sha256(msgspec.json.encode(mark)).hexdigest()[:16] for mark in marks}

    @functools.cached_property
    def _file_hashes(self) -> dict[str | None, str]:
        return {file.source: file.sha256 for file in self.info.inputs}

    def mapped(self, perturbation: str, split: str) -> pa.Table:
        """Takes no memory. Parquet is compressed, so each shard is first unpacked into the cache."""
        tables = []
        for shard in self._shards(perturbation, split):
            path = cache_folder() / "arrow" / f"{shard.sha256}.arrow"
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_suffix(".lock")):
                if not _is_whole_arrow(path):
                    with atomic_path(path) as partial, pa.ipc.new_file(str(partial), SCHEMA) as writer:
                        for batch in self._read(shard):
                            writer.write_batch(batch)
            tables.append(pa.ipc.open_file(pa.memory_map(str(path))).read_all())
        return pa.concat_tables(tables)

    def _batches(self, perturbation: str, split: str) -> Iterator[pa.RecordBatch]:
        return (batch for shard in self._shards(perturbation, split) for batch in self._read(shard))

    def _shards(self, perturbation: str, split: str) -> list[Shard]:
        if split not in (splits := self.config(perturbation).rows):
            raise CiprError(f"{self} has no split {split!r}. {suggest(split, splits)}")
        return [
            shard for shard in self.info.shards if (shard.perturbation, shard.split) == (perturbation, split)
        ]

    def _read(self, shard: Shard) -> Iterator[pa.RecordBatch]:
        path = self.file(shard)
        if not path.is_file() or sha256(path) != shard.sha256:
            raise CiprError(f"{path} is missing or has changed: build the dataset again")
        with pq.ParquetFile(path) as file:
            yield from (batch.cast(SCHEMA) for batch in file.iter_batches(256))


def _not_built(folder: str | Path) -> CiprError:
    return CiprError(f"{folder} has no {INDEX}: give a folder that `cipr-data build` wrote")


def _is_whole_arrow(path: Path) -> bool:
    try:
        return bool(pa.ipc.open_file(pa.memory_map(str(path))).schema == SCHEMA)
    except (OSError, pa.ArrowInvalid):
        return False
