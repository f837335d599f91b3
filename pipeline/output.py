"""Replacing the dataset in a folder: all at once, and touching only files of our own."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from ..core.errors import CiprError
from .store import INDEX, SHARD_PATH, BuildInfo, Dataset

CARD, REJECTS = "README.md", "rejects.jsonl"
_WORK = ".cipr-build"


@contextmanager
def staging(out: Path) -> Iterator[Path]:
    """An empty folder to build in. It lies inside `out`, so that moving files from it is atomic."""
    _check_ours(out)
    made = [folder for folder in (out, *out.parents) if not folder.exists()]
    work = out / _WORK
    work.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(work / "lock", blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise CiprError(f"another build is writing to {out}") from None
    try:
        shutil.rmtree(work / "new", ignore_errors=True)  # left by a build that was killed
        (work / "new").mkdir()
        yield work / "new"
    finally:
        shutil.rmtree(work, ignore_errors=True)
        lock.release()
        with suppress(OSError):
            for folder in made:
                folder.rmdir()  # only if the build failed and it is empty


def commit(stage: Path, out: Path, info: BuildInfo) -> None:
    """New shards move in beside the old ones, `build.json` switches over, and then the old ones go."""
    paths = [shard.path for shard in info.shards]
    for path in (*paths, REJECTS, CARD, INDEX):
        (out / path).parent.mkdir(parents=True, exist_ok=True)
        (stage / path).replace(out / path)
    found = {file.relative_to(out).as_posix() for file in out.glob("data/*/*.parquet")}
    for path in filter(SHARD_PATH.match, found.difference(paths)):
        (out / path).unlink()
        with suppress(OSError):
            (out / path).parent.rmdir()


def is_built_file(path: Path) -> bool:
    for folder in path.parents[:3]:
        inside = path.relative_to(folder).as_posix()
        if (inside in (INDEX, CARD, REJECTS) or SHARD_PATH.match(inside)) and (folder / INDEX).is_file():
            with (folder / INDEX).open("rb") as index:
                return b'"cipr_version"' in index.read(100)
    return False


def _check_ours(out: Path) -> None:
    if out.exists() and not out.is_dir():
        raise CiprError(f"{out} is a file: choose a folder for the output")
    if (out / INDEX).exists():
        Dataset(out)  # refuses a stranger's file, and a newer release's
    elif out.exists() and any(out.iterdir()) and not (out / _WORK).is_dir():
        raise CiprError(f"{out} holds files that are not a built dataset: choose a new or empty folder")
