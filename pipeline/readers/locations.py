"""Where a manifest's paths lead: this machine, the cache, the Hub or an fsspec URL.

A remote file is copied into the cache, so that everything after this reads local files.
"""

import glob
import os
import re
from abc import ABC, abstractmethod
from pathlib import Path, PurePosixPath

from ...core.errors import CiprError
from ...support.console import without_credentials
from ...support.storage import Storage, cache_folder, expand_home, is_url
from .fetch import CACHE_SCHEME

Name = PurePosixPath

_HUB = re.compile(r"hf://datasets/([\w.-]+/[\w.-]+)(?:@(refs/(?:convert|pr)/\w+|[^/]+))?(?:/(.*))?")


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


def locate(written: str, folder: Path) -> tuple[Location, str]:
    """The place, and the pattern inside it."""
    if written.startswith(CACHE_SCHEME):
        return _Local(cache_folder(), CACHE_SCHEME), written.removeprefix(CACHE_SCHEME)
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


def one_file(written: str, folder: Path) -> Path:
    place, pattern = locate(written, folder)
    if not place.has(Name(pattern)):
        raise CiprError(f"{written}: no such file")
    return place.get(Name(pattern))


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


def _matching(names: list[str], pattern: str, place: Location) -> list[Name]:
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
        raise CiprError(f"{place.shown(Name(pattern))}: no such file")
    return sorted(found)


class _Remote(Location):
    def __init__(self, url: str) -> None:
        self._storage = Storage(url)
        self.prefix = f"{self._storage.place}/"

    def matches(self, pattern: str) -> list[Name]:
        top = "" if glob.has_magic(pattern) or pattern == "." else pattern
        return _matching(self._storage.files(top), pattern, self)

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
        return _matching(self._names, pattern, self)

    def has(self, name: Name) -> bool:
        return str(name) in self._names

    def get(self, name: Name) -> Path:
        from ...support.hub import hub_errors

        with hub_errors(f"cannot download {self.shown(name)}"):
            path = self._api.hf_hub_download(
                self._repository, str(name), repo_type="dataset", revision=self._commit
            )
        return Path(path)
