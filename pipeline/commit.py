"""Replacing the dataset in a folder: one build at a time, only its own dataset, and all at once.

A build holds `staging` while it fills the work folder, passes `check_replaceable`, and ends with `commit`.
"""

import hashlib
import os
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock
import msgspec
from msgspec import Struct

from ..core.errors import CiprError
from ..core.jsontext import Json
from ..support.console import logger, without_credentials
from ..support.storage import Storage, decode_versioned, json_bytes
from .card import dataset_card
from .fingerprints import digest
from .store import CARD, FORMAT_VERSION, INDEX, REJECTS, SHARD_PATH, BuildInfo, Shard

OWNER, OWNER_VERSION = ".cipr-manifest.json", 1  # apart from `build.json`, which is the same in any folder
WORK = ".cipr-build"  # inside the output, so that moving files from it is atomic
DONE = f"{WORK}/done"  # finished work, which outlasts a build that is stopped
_TEMPORARY = f"{WORK}/passing"
SLICES = f"{_TEMPORARY}/slices"
IN_MEMORY = "in-memory/"  # begins the path of an input that was data in memory
_JOURNAL = f"{WORK}/journal"  # what is ours while `build.json` cannot say: shards by path, the rest by hash
_LOCK = f"{WORK}/lock"

BEAT_SECONDS = 3.0
_BEATS_TO_EXPIRE = 5

ConfirmLock = Callable[[], None]  # raises if another build has taken over


# One build at a time


@contextmanager
def staging(out: Storage) -> Iterator[ConfirmLock]:
    """Sole use of the work folder. The lock never outlasts a build that is killed."""
    _check_is_output(out)
    made = [folder for folder in (out.local, *out.local.parents) if not folder.exists()] if out.local else []
    try:
        with _file_lock(out, out.local / _LOCK) if out.local else _lease(out) as confirm:
            out.remove(_TEMPORARY)  # left by a build that was killed
            try:
                yield confirm
            finally:
                with suppress(OSError):
                    out.remove(_TEMPORARY)
    finally:
        with suppress(OSError):
            for folder in (out.local / WORK, *made) if out.local else ():
                folder.rmdir()  # only those that are empty


@contextmanager
def scratch(out: Storage) -> Iterator[Path]:
    """A folder on this machine, from which `out` can take files."""
    parent = out.local and out.local / _TEMPORARY
    with tempfile.TemporaryDirectory(dir=parent, ignore_cleanup_errors=True) as folder:
        yield Path(folder)


def _check_is_output(out: Storage) -> None:
    if out.local and out.local.exists() and not out.local.is_dir():
        raise CiprError(f"{out} is a file: choose a folder for the output")
    if not previous_build(out) and not out.exists(WORK):
        names = (path.name for path in out.local.glob("*")) if out.local else out.files()
        if any(name != OWNER for name in names):  # which `rm out/*` leaves behind
            raise CiprError(f"{out} holds files that are not a built dataset: choose a new or empty folder")


@contextmanager
def _file_lock(out: Storage, path: Path) -> Iterator[ConfirmLock]:
    lock = filelock.FileLock(path, blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise _busy(out) from None
    try:
        yield lambda: None
    finally:
        with suppress(OSError):  # while it is held, or a second build could lock the file as it goes
            path.unlink()
        lock.release()


@contextmanager
def _lease(out: Storage) -> Iterator[ConfirmLock]:
    """An object store has no locks. The holder keeps rewriting a file, and one that stands still is taken."""
    token, ended = uuid.uuid4().hex.encode(), threading.Event()

    def confirm() -> None:
        if not (out.read(_LOCK) or b"").startswith(token):
            raise _busy(out)

    def beat() -> None:
        while not ended.wait(BEAT_SECONDS):
            with suppress(OSError, CiprError):
                confirm()
                out.write(_LOCK, token + uuid.uuid4().hex.encode())

    if not out.create(_LOCK, token):
        logger.info(f"Waiting to see whether another build still writes to {out}.")
        seen = out.read(_LOCK)
        for _ in range(_BEATS_TO_EXPIRE):
            time.sleep(BEAT_SECONDS)
            if out.read(_LOCK) not in (seen, None):
                raise _busy(out)
        out.write(_LOCK, token)
        time.sleep(BEAT_SECONDS)  # of two that took it at once, the later keeps it
        confirm()
    heartbeat = threading.Thread(target=beat, daemon=True)
    heartbeat.start()
    try:
        yield confirm
    finally:
        ended.set()
        heartbeat.join()
        with suppress(OSError, CiprError):
            confirm()
            out.remove(_LOCK)


def _busy(out: Storage) -> CiprError:
    return CiprError(f"another build is writing to {out}")


# Only its own dataset


class Owner(Struct, frozen=True, kw_only=True):
    """The manifest file that a dataset was built from, which stays the same when it is edited."""

    format_version: int = OWNER_VERSION
    name: str
    place: str  # a hash, since the dataset may be shared

    @classmethod
    def of(cls, manifest: Path, out: Storage) -> "Owner":
        """Its place is taken from the output, so the two may move together, or for a URL from its folder."""
        path, folder = manifest.resolve(), out.local and out.local.resolve()
        start = folder if folder and folder.drive == path.drive else path.parent.parent
        name = os.fsencode(path.name).decode(errors="backslashreplace")
        return cls(name=name, place=digest(os.fsencode(os.path.relpath(path, start))))


def previous_build(out: Storage) -> BuildInfo | None:
    """Refuses a stranger's file, and a newer release's."""
    data = out.read(INDEX)
    return None if data is None else decode_versioned(data, f"{out}/{INDEX}", BuildInfo, FORMAT_VERSION)


def check_replaceable(
    out: Storage,
    old: BuildInfo | None,
    owner: Owner | None,
    manifest: Json,
    hashes: set[str],
    limit: int | None,
) -> None:
    """Raises if anything would be lost to a build of this `manifest`, from inputs with these `hashes`."""
    advice = "choose another folder with --out, or pass --overwrite to replace it"
    if old and limit and not old.limit:
        raise CiprError(f"{out} holds a whole dataset, and this build has a --limit: {advice}")
    if old:
        data = out.read(OWNER)
        recorded = None if data is None else decode_versioned(data, f"{out}/{OWNER}", Owner, OWNER_VERSION)
        if recorded:  # the same file, however edited, or one that says and reads the same
            read = {file.sha256 for file in old.inputs if file.sha256}
            is_ours = recorded == owner or (old.manifest == manifest and read <= hashes)
        else:
            is_ours = _named_sources(old.manifest) <= _named_sources(manifest)
        if not is_ours:
            name = f" ({recorded.name})" if recorded else ""
            raise CiprError(f"{out} holds the dataset of another manifest{name}: {advice}")
        if any(file.path.startswith(IN_MEMORY) and file.sha256 not in hashes for file in old.inputs):
            raise CiprError(f"{out} was built from other data in memory, which may be gone: {advice}")

    ours, names = _written(out, old), [CARD, REJECTS]
    if old and not old.keys:  # a copy from the Hub has fewer hashes to tell by
        names = [CARD] if old.card else []
    for name in names:
        if (found := out.sha256(name)) and found not in ours:
            raise CiprError(f"{out}/{name} is not as a build left it: move it, or pass --overwrite")


def _named_sources(manifest: Json) -> set[str]:
    named = (source.get("path") or source.get("tools") or "synthetic" for source in manifest["sources"])
    listed = (paths if isinstance(paths, list) else [paths] for paths in named)
    return {without_credentials(path) for paths in listed for path in paths}


def _written(out: Storage, old: BuildInfo | None) -> set[str]:
    """By the last build that finished, and by any that was stopped while it switched over."""
    written = set((out.read(_JOURNAL) or b"").decode(errors="replace").split())
    if old:
        written.update(shard.path for shard in old.shards)
        written.add(old.card or hashlib.sha256(dataset_card(old).encode()).hexdigest())
        written.add(old.keys.rejects if old.keys else "")
    return written


# All at once


def is_whole(out: Storage, shard: Shard) -> bool:
    """In the work folder or, if a build got as far as moving it, in its place."""
    return shard.sha256 == (out.sha256(f"{DONE}/{shard.path}") or out.sha256(shard.path))


def commit(out: Storage, old: BuildInfo | None, new: BuildInfo, rejects: bytes, owner: Owner | None) -> None:
    """New shards move in beside the old ones, `build.json` switches over, and then the old ones go."""
    card = dataset_card(new).encode()
    new = msgspec.structs.replace(new, card=hashlib.sha256(card).hexdigest())
    files = {REJECTS: rejects, CARD: card, INDEX: json_bytes(new)}
    wanted = {shard.path for shard in new.shards}
    ours = _written(out, old) | wanted | {hashlib.sha256(data).hexdigest() for data in files.values()}
    out.write(_JOURNAL, "\n".join(sorted(ours)).encode())

    for path in out.files(f"{DONE}/data"):
        if path.removeprefix(f"{DONE}/") in wanted:
            out.move(path, path.removeprefix(f"{DONE}/"))
    changed = [name for name, data in files.items() if out.read(name) != data]
    for name in changed:  # all are written before any is moved, in case the disk is full
        out.write(f"{_TEMPORARY}/{name}", files[name])
    for name in changed:
        out.move(f"{_TEMPORARY}/{name}", name)

    for path in filter(SHARD_PATH.match, ours.intersection(out.files("data")) - wanted):
        out.remove(path)
        if out.local:
            with suppress(OSError):
                (out.local / path).parent.rmdir()
    out.remove(_JOURNAL)
    if owner is None:
        out.remove(OWNER)
    elif out.read(OWNER) != json_bytes(owner):
        out.write(OWNER, json_bytes(owner))
