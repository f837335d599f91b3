"""Getting public data into the user's cache."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from dataclasses import dataclass
from pathlib import Path

from ..core.errors import CiprError, suggest
from ..support.files import sha256

CACHE_SCHEME = "cache://"


@dataclass(frozen=True)
class Wheel:
    """Data that its makers ship inside a Python package, which is unpacked but never installed."""

    requirement: str
    sha256: str
    members: str  # a pattern whose first group is the path to unpack to


DATA = {
    "bfcl": Wheel(
        "bfcl-eval==2026.3.23",
        "3bb6dfa5f0c68ad403c9ec50b00db2bb3b4cc9b38ab1ff33f48fe30d853d3a0a",
        r"bfcl_eval/data/((?:possible_answer/)?BFCL_v4_(?:live_|simple_|multiple|parallel|irrelevance)\w*\.json)",
    )
}


def cache_folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("CIPR_CACHE") or Path(base) / "cipr")


def fetch(name: str, wheel_file: Path | None = None) -> Path:
    """The folder that holds the data. Nothing is downloaded if it is there already."""
    if name not in DATA:
        raise CiprError(f"there is no data called {name!r}. {suggest(name, DATA)}")
    wheel, folder = DATA[name], cache_folder() / name
    receipt = folder / f".{wheel.sha256}"
    if receipt.is_file() and all((folder / path).is_file() for path in receipt.read_text().split()):
        return folder

    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".") as temporary:
        wheel_file = wheel_file or _download(wheel.requirement, Path(temporary))
        if (digest := sha256(wheel_file)) != wheel.sha256:
            raise CiprError(
                f"{wheel_file.name} has the SHA-256 {digest}, not {wheel.requirement}'s {wheel.sha256}"
            )
        with zipfile.ZipFile(wheel_file) as archive:
            members = [match for entry in archive.namelist() if (match := re.fullmatch(wheel.members, entry))]
            for member in members:
                (folder / member[1]).parent.mkdir(exist_ok=True)
                shutil.move(archive.extract(member[0], temporary), folder / member[1])
    receipt.write_text("\n".join(member[1] for member in members))
    return folder


def _download(requirement: str, folder: Path) -> Path:
    """Through pip, which knows the user's index, proxy and certificates."""
    options = [
        "--no-deps",
        "--only-binary=:all:",
        "--ignore-requires-python",
        "--quiet",
        "--dest",
        str(folder),
    ]
    command = [sys.executable, "-m", "pip", "download", *options, requirement]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        cause = next((line for line in reversed(done.stderr.splitlines()) if line.strip()), "")
        raise CiprError(
            f"pip could not download {requirement}: {cause}\n"
            "Get its wheel another way, and pass it with --from."
        )
    return next(folder.glob("*.whl"))
