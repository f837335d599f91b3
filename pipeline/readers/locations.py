"""Where a manifest's paths lead, and which of the files there are data.

A path is on this machine, in the cache, on the Hub or at an fsspec URL. A remote file is copied into the
cache, so that everything after this reads local files.
"""

import contextlib
import glob
import itertools
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from msgspec import Struct

from ...core.errors import CiprError
from ...core.jsontext import loads
from ...support.console import without_credentials
from ...support.storage import Storage, cache_folder, expand_home, is_url, read_versioned
from ..splits import is_split_name, split_named_in
from ..store import CARD, FORMAT_VERSION, INDEX, REJECTS, SHARD_PATH, BuildInfo

Name = PurePosixPath

_CACHE = "cache://"
_HUB = re.compile(r"hf://datasets/([\w.-]+/[\w.-]+)(?:@(refs/(?:convert|pr)/\w+|[^/]+))?(?:/(.*))?")
EXPORT_INDEX, EXPORT_VERSION = ".cipr-export.json", 1
_SAVED_STATE, _SAVED_SPLITS = "state.json", "dataset_dict.json"
_EXPORTS = ("openai", "trl", "sharegpt", "verl", "bfcl")  # known beside their dataset even with no index
_COMPRESSED = (".gz", ".zst", ".zstd")


class Location(ABC):
    prefix = ""  # what stands before a file's name where it is shown

    @abstractmethod
    def matches(self, pattern: str) -> list[Name]:
        """The files that a name or a glob stands for. A folder stands for its files, less hidden ones."""

    @abstractmethod
    def has(self, name: Name) -> bool: ...

    @abstractmethod
    def get(self, name: Name) -> Path: ...

    def version(self, name: Name) -> str:
        """Changes when the file may have."""
        return ""

    def shown(self, name: Name) -> str:
        return without_credentials(self.prefix + os.fsencode(name).decode(errors="backslashreplace"))

    def _matching(self, names: list[str], pattern: str) -> list[Name]:
        """`matches`, among the names of a listing."""
        from fsspec.utils import glob_translate

        wanted = re.compile(glob_translate(Name(pattern).as_posix()))
        found = [
            name
            for name in map(Name, names)
            if any(
                (top == Name(pattern) or wanted.match(str(top)))
                and not any(part.startswith(".") for part in name.relative_to(top).parts)
                for top in (name, *name.parents)
            )
        ]
        if not found:
            raise CiprError(f"{self.shown(Name(pattern))}: no such file")
        return sorted(found)


def locate(written: str, folder: Path) -> tuple[Location, str]:
    """The location, and the pattern inside it."""
    if written.startswith(_CACHE):
        return _Local(cache_folder(), _CACHE), written.removeprefix(_CACHE)
    if written.startswith("hf://"):
        if not (hub := _HUB.fullmatch(written)):
            raise CiprError(f"{written}: write it as hf://datasets/OWNER/NAME@REVISION/PATH")
        return _Hub(hub[1], hub[2]), hub[3] or "."
    if is_url(written) and not written.startswith("file://"):
        cut = re.split(r"[*\[]", written.rstrip("/"))[0].rfind("/")
        if written[cut - 1] == "/":
            return _Remote(written), "."
        return _Remote(written[:cut]), written[cut + 1 :]
    return _Local(folder), expand_home(written.removeprefix("file://")).as_posix()


class _Local(Location):
    def __init__(self, root: Path, prefix: str = "") -> None:
        self.root, self.prefix = root, prefix

    def matches(self, pattern: str) -> list[Name]:
        is_plain = (self.root / pattern).exists()
        tops = [pattern] if is_plain else glob.glob(pattern, root_dir=self.root, recursive=True)  # noqa: PTH207
        if not tops:
            fetch = f"Run: cipr-data fetch {Name(pattern).parts[0]}" if self.prefix and pattern else ""
            raise CiprError(
                f"{self.prefix}{pattern}: no such file. {fetch or f'Looked in {self.root.resolve()}.'}"
            )
        found = {Path(top) for top in tops if not (self.root / top).is_dir()}
        for top in tops:
            for parent, folders, files in os.walk(self.root / top):
                folders[:] = [folder for folder in folders if not folder.startswith(".")]
                inside = top / Path(parent).relative_to(self.root / top)
                found |= {inside / file for file in files if not file.startswith(".")}
        return sorted(Name(path.as_posix()) for path in found)

    def has(self, name: Name) -> bool:
        return (self.root / name).is_file()

    def get(self, name: Name) -> Path:
        return self.root / name

    def version(self, name: Name) -> str:
        status = (self.root / name).stat()
        return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


class _Remote(Location):
    def __init__(self, url: str) -> None:
        self._storage = Storage(url)
        self.prefix = f"{self._storage.place}/"

    def matches(self, pattern: str) -> list[Name]:
        top = "" if glob.has_magic(pattern) or pattern == "." else pattern
        return self._matching(self._storage.files(top), pattern)

    def has(self, name: Name) -> bool:
        return self._storage.exists(str(name))

    def get(self, name: Name) -> Path:
        return self._storage.download(str(name))

    def version(self, name: Name) -> str:
        return self._storage.version(str(name))


class _Hub(Location):
    """One commit of a dataset. A branch or tag is pinned to its commit first."""

    def __init__(self, repository: str, revision: str | None) -> None:
        from huggingface_hub import HfApi

        from ...support.hub import hub_errors

        self._api, self._repository = HfApi(), repository
        with hub_errors(f"cannot read hf://datasets/{repository}"):
            self._commit = self._api.dataset_info(repository, revision=revision).sha
            self._names = self._api.list_repo_files(repository, repo_type="dataset", revision=self._commit)
        self.prefix = f"hf://datasets/{repository}@{self._commit}/"

    def matches(self, pattern: str) -> list[Name]:
        return self._matching(self._names, pattern)

    def has(self, name: Name) -> bool:
        return str(name) in self._names

    def get(self, name: Name) -> Path:
        from ...support.hub import hub_errors

        with hub_errors(f"cannot download {self.shown(name)}"):
            path = self._api.hf_hub_download(
                self._repository, str(name), repo_type="dataset", revision=self._commit
            )
        return Path(path)


# Folders that have an index: our datasets and exports, and those of `save_to_disk`.


class DataFile(NamedTuple):
    name: Name
    label: str  # the `source` of its rows
    split: str | None  # as its folder's index or its name has it


class ExportIndex(Struct, kw_only=True):
    format_version: int = EXPORT_VERSION
    files: list[str]


def data_files(location: Location, pattern: str) -> Iterator[DataFile]:
    names, top = location.matches(pattern), Name(pattern)
    if top / INDEX in names and _is_built(location, top):
        info = read_versioned(location.get(top / INDEX), BuildInfo, FORMAT_VERSION)
        shards = (shard for shard in info.shards if shard.perturbation == info.first_config)
        yield from (DataFile(top / s.path, Name(s.path).stem.rpartition("-")[0], s.split) for s in shards)
        return
    saved = {
        name.parent: files
        for name in names
        if name.name == _SAVED_STATE and (files := _saved(location, name))
    }
    for folder_name, files in saved.items():
        if missing := [file for file in files if not location.has(folder_name / file)]:
            raise CiprError(
                f"{location.shown(folder_name / missing[0])} is missing, which {_SAVED_STATE} lists"
            )
    for name in names:
        if name.parent in saved:
            if name.name in saved[name.parent]:
                folder = Name(location.shown(name.parent)).name
                is_split = location.has(name.parent.parent / _SAVED_SPLITS) and is_split_name(folder)
                label = folder if len(saved[name.parent]) == 1 else f"{folder}/{name.stem}"
                yield DataFile(name, label or name.stem, folder if is_split else split_named_in(name.parent))
        elif name == top or not (name.name == _SAVED_SPLITS or _is_built_file(location, name)):
            shown = Name(location.shown(name))
            label = Name(shown.stem).stem if shown.suffix in _COMPRESSED else shown.stem
            yield DataFile(name, label, split_named_in(name))


def exports_among(location: Location, pattern: str, names: list[Name]) -> set[Name]:
    """Exports that the pattern only comes upon. Read back, their twins would pass for real tools."""
    named = Name(*itertools.takewhile(lambda part: not glob.has_magic(part), Name(pattern).parts))
    exported = set()
    for folder in {folder for name in names for folder in name.parents[:3]} - {named, *named.parents}:
        dataset, _, target = folder.name.rpartition("-")
        if location.has(folder / EXPORT_INDEX):
            index = read_versioned(location.get(folder / EXPORT_INDEX), ExportIndex, EXPORT_VERSION)
            exported |= {folder / file for file in index.files}
        elif dataset and target in _EXPORTS and _is_built(location, folder.parent / dataset):
            exported |= {name for name in names if folder in name.parents}
    return exported


def _is_built(location: Location, folder: Name) -> bool:
    if not location.has(folder / INDEX):
        return False
    with location.get(folder / INDEX).open("rb") as index:
        return b'"cipr_version"' in index.read(100)


def _is_built_file(location: Location, name: Name) -> bool:
    """A glob passes these over, or a second build would read the first."""
    for folder in name.parents[:3]:
        inside = name.relative_to(folder).as_posix()
        if (inside in (INDEX, CARD, REJECTS) or SHARD_PATH.match(inside)) and _is_built(location, folder):
            return True
    return False


def _saved(location: Location, state: Name) -> list[str]:
    """The files of the table. Others beside them are caches of `map`."""
    with contextlib.suppress(CiprError, LookupError, TypeError):
        return [entry["filename"] for entry in loads(location.get(state).read_bytes())["_data_files"]]
    return []
