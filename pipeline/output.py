"""Replacing the dataset in a folder: all at once, and touching only files of our own."""

import hashlib
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..core.errors import CiprError
from ..support.storage import Storage, decode_versioned
from .card import dataset_card
from .locks import Lock, locked
from .store import CARD, FORMAT_VERSION, INDEX, REJECTS, SHARD_PATH, BuildInfo, Shard

OWNER = ".cipr-manifest.json"  # apart from `build.json`, whose bytes are the same in any folder
WORK = ".cipr-build"
DONE = f"{WORK}/done"  # finished work, which outlasts a build that is stopped
_PASSING = f"{WORK}/passing"
_JOURNAL = f"{WORK}/journal"  # what is ours while `build.json` cannot say: shards by path, the rest by hash
SLICES = f"{_PASSING}/slices"


@contextmanager
def staging(out: Storage) -> Iterator[Lock]:
    """Sole use of the work folder. It lies inside `out`, so that moving files from it is atomic."""
    _check_ours(out)
    made = [folder for folder in (out.local, *out.local.parents) if not folder.exists()] if out.local else []
    try:
        with locked(out, f"{WORK}/lock") as lock:
            out.remove(_PASSING)  # left by a build that was killed
            try:
                yield lock
            finally:
                with suppress(OSError):
                    out.remove(_PASSING)
    finally:
        with suppress(OSError):
            for folder in (out.local / WORK, *made) if out.local else ():
                folder.rmdir()  # only those that are empty


@contextmanager
def scratch(out: Storage) -> Iterator[Path]:
    """A folder on this machine, from which `out` can take files."""
    parent = out.local and out.local / _PASSING
    with tempfile.TemporaryDirectory(dir=parent, ignore_cleanup_errors=True) as folder:
        yield Path(folder)


def previous(out: Storage) -> BuildInfo | None:
    """Refuses a stranger's file, and a newer release's."""
    data = out.read(INDEX)
    return None if data is None else decode_versioned(data, f"{out}/{INDEX}", BuildInfo, FORMAT_VERSION)


def is_whole(out: Storage, shard: Shard) -> bool:
    """In the work folder or, if a build got as far as moving it, in its place."""
    return shard.sha256 == (out.sha256(f"{DONE}/{shard.path}") or out.sha256(shard.path))


def edited_file(out: Storage, old: BuildInfo | None) -> str | None:
    """The name of a file that a build would replace, though none wrote it as it stands."""
    ours = _written(out, old)
    names = [CARD, REJECTS]
    if old and not old.keys:  # a copy from the Hub has fewer hashes to tell by
        names = [CARD] if old.card else []
    return next((name for name in names if (found := out.sha256(name)) and found not in ours), None)


def commit(out: Storage, old: BuildInfo | None, shards: list[Shard], files: dict[str, bytes]) -> None:
    """New shards move in beside the old ones, the last of `files` switches over, and then the old ones go."""
    wanted = {shard.path for shard in shards}
    ours = _written(out, old) | wanted | {hashlib.sha256(data).hexdigest() for data in files.values()}
    out.write(_JOURNAL, "\n".join(sorted(ours)).encode())
    for path in out.files(f"{DONE}/data"):
        if path.removeprefix(f"{DONE}/") in wanted:
            out.move(path, path.removeprefix(f"{DONE}/"))
    changed = [name for name, data in files.items() if out.read(name) != data]
    for name in changed:  # all are written before any is moved, in case the disk is full
        out.write(f"{_PASSING}/{name}", files[name])
    for name in changed:
        out.move(f"{_PASSING}/{name}", name)
    for path in filter(SHARD_PATH.match, ours.intersection(out.files("data")) - wanted):
        out.remove(path)
        if out.local:
            with suppress(OSError):
                (out.local / path).parent.rmdir()
    out.remove(_JOURNAL)


def _written(out: Storage, old: BuildInfo | None) -> set[str]:
    """By the last build that finished, and by any that was stopped while it switched over."""
    written = set((out.read(_JOURNAL) or b"").decode(errors="replace").split())
    if old:
        written.update(shard.path for shard in old.shards)
        written.add(old.card or hashlib.sha256(dataset_card(old).encode()).hexdigest())
        written.add(old.keys.rejects if old.keys else "")
    return written


def _check_ours(out: Storage) -> None:
    if out.local and out.local.exists() and not out.local.is_dir():
        raise CiprError(f"{out} is a file: choose a folder for the output")
    if not previous(out) and not out.exists(WORK):
        names = (path.name for path in out.local.glob("*")) if out.local else out.files()
        if any(name != OWNER for name in names):  # which `rm out/*` leaves behind
            raise CiprError(f"{out} holds files that are not a built dataset: choose a new or empty folder")
