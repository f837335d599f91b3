"""Picking the data out of folders that have an index: ours, and those of `save_to_disk`."""

import contextlib
import glob
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct

from ...core.errors import CiprError
from ...core.jsontext import loads
from ...support.storage import read_versioned
from ..splits import is_split_name, split_named_in
from ..store import CARD, FORMAT_VERSION, INDEX, REJECTS, SHARD_PATH, BuildInfo
from .locations import Location, Name

EXPORT_INDEX, EXPORT_VERSION = ".cipr-export.json", 1
_SAVED_STATE, _SAVED_SPLITS = "state.json", "dataset_dict.json"
_EXPORTS = ("openai", "trl", "sharegpt", "verl", "bfcl")  # known beside their dataset even with no index
_PACKINGS = (".gz", ".zst", ".zstd")


class DataFile(NamedTuple):
    name: Name
    label: str  # the `source` of its rows
    split: str | None  # as its folder's index or its name has it


class ExportIndex(Struct, kw_only=True):
    format_version: int = EXPORT_VERSION
    files: list[str]


def data_files(place: Location, pattern: str) -> Iterator[DataFile]:
    names, top = place.matches(pattern), Name(pattern)
    if top / INDEX in names and _is_built(place, top):
        # One config holds every sample.
        info = read_versioned(place.get(top / INDEX), BuildInfo, FORMAT_VERSION)
        shards = (shard for shard in info.shards if shard.perturbation == next(iter(info.configs)))
        yield from (DataFile(top / s.path, Name(s.path).stem.rpartition("-")[0], s.split) for s in shards)
        return
    saved = {
        name.parent: files for name in names if name.name == _SAVED_STATE and (files := _saved(place, name))
    }
    for folder_name, files in saved.items():
        if missing := [file for file in files if not place.has(folder_name / file)]:
            raise CiprError(f"{place.shown(folder_name / missing[0])} is missing, which {_SAVED_STATE} lists")
    for name in names:
        if name.parent in saved:
            if name.name in saved[name.parent]:
                folder = Name(place.shown(name.parent)).name
                is_split = place.has(name.parent.parent / _SAVED_SPLITS) and is_split_name(folder)
                label = folder if len(saved[name.parent]) == 1 else f"{folder}/{name.stem}"
                yield DataFile(name, label or name.stem, folder if is_split else split_named_in(name.parent))
        elif name == top or not (name.name == _SAVED_SPLITS or _is_built_file(place, name)):
            shown = Name(place.shown(name))
            label = Name(shown.stem).stem if shown.suffix in _PACKINGS else shown.stem
            yield DataFile(name, label, split_named_in(name))


def exports_among(place: Location, pattern: str, names: list[Name]) -> set[Name]:
    """Exports that the pattern only comes upon. Read back, their twins would pass for real tools."""
    named = Name(*itertools.takewhile(lambda part: not glob.has_magic(part), Name(pattern).parts))
    exported = set()
    for folder in {folder for name in names for folder in name.parents[:3]} - {named, *named.parents}:
        dataset, _, target = folder.name.rpartition("-")
        if place.has(folder / EXPORT_INDEX):
            index = read_versioned(place.get(folder / EXPORT_INDEX), ExportIndex, EXPORT_VERSION)
            exported |= {folder / file for file in index.files}
        elif dataset and target in _EXPORTS and _is_built(place, folder.parent / dataset):
            exported |= {name for name in names if folder in name.parents}
    return exported


def _is_built(place: Location, folder: Name) -> bool:
    if not place.has(folder / INDEX):
        return False
    with place.get(folder / INDEX).open("rb") as index:
        return b'"cipr_version"' in index.read(100)


def _is_built_file(place: Location, name: Name) -> bool:
    """A glob passes these over, or a second build would read the first."""
    for folder in name.parents[:3]:
        inside = name.relative_to(folder).as_posix()
        if (inside in (INDEX, CARD, REJECTS) or SHARD_PATH.match(inside)) and _is_built(place, folder):
            return True
    return False


def _saved(place: Location, state: Name) -> list[str]:
    """The files of the table. Others beside them are caches of `map`."""
    with contextlib.suppress(CiprError, LookupError, TypeError):
        return [entry["filename"] for entry in loads(place.get(state).read_bytes())["_data_files"]]
    return []
