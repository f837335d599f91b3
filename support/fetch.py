"""Getting public data into the user's cache."""

import hashlib
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from dataclasses import dataclass
from pathlib import Path

import msgspec

from ..core.errors import CiprError, suggest
from .storage import cache_folder, sha256, write_atomic


@dataclass(frozen=True)
class Wheel:
    """Data that its makers ship inside a Python package, which is unpacked but never installed."""

    requirement: str
    sha256: str
    members: str  # a pattern whose first group is the path to unpack to

    @property
    def version(self) -> str:
        return self.sha256

    def unpack(self, origin: str | None, folder: Path) -> list[str]:
        wheel = Path(origin) if origin else _download(self.requirement, folder)
        if (digest := sha256(wheel)) != self.sha256:
            raise CiprError(f"{wheel.name} has the SHA-256 {digest}, not {self.requirement}'s {self.sha256}")
        with zipfile.ZipFile(wheel) as archive:
            members = [match for entry in archive.namelist() if (match := re.fullmatch(self.members, entry))]
            for member in members:
                (folder / member[1]).parent.mkdir(parents=True, exist_ok=True)
                (folder / member[1]).write_bytes(archive.read(member[0]))
        return [member[1] for member in members]


@dataclass(frozen=True)
class Files:
    """Parquet files or JSON lists, at an address that names a commit."""

    url: str
    rows: dict[str, int]  # of each file

    @property
    def version(self) -> str:
        return hashlib.sha256(self.url.encode()).hexdigest()

    def unpack(self, origin: str | None, folder: Path) -> list[str]:
        import httpx2

        for name, rows in self.rows.items():
            place = f"{(origin or self.url).rstrip('/')}/{name}"
            try:
                if re.match("https?://", place):
                    response = httpx2.get(place, follow_redirects=True, timeout=60).raise_for_status()
                    (folder / name).write_bytes(response.content)
                else:
                    shutil.copyfile(place, folder / name)
                found = _rows_in(folder / name)
            except (httpx2.HTTPError, ValueError, msgspec.DecodeError) as error:
                cause = str(error).partition("\n")[0]
                raise CiprError(
                    f"cannot get {place}: {cause}\nWith the files at hand, pass their folder to --from."
                ) from None
            if found != rows:
                raise CiprError(f"{place} has {found:,} rows, not {rows:,}")
        return list(self.rows)


def _rows_in(path: Path) -> int:
    import pyarrow.parquet as pq

    if path.suffix == ".json":
        return len(msgspec.json.decode(path.read_bytes(), type=list[msgspec.Raw]))
    return int(pq.read_metadata(path).num_rows)


BFCL = "bfcl-eval==2026.3.23"
_BFCL_SHA256 = "3bb6dfa5f0c68ad403c9ec50b00db2bb3b4cc9b38ab1ff33f48fe30d853d3a0a"

DATA: dict[str, Wheel | Files] = {
    "bfcl": Wheel(
        BFCL,
        _BFCL_SHA256,
        r"bfcl_eval/data/((?:possible_answer/)?BFCL_v4_(?:live_|simple_|multiple|parallel|irrelevance)\w*\.json)",
    ),
    "bfcl-multi-turn": Wheel(
        BFCL,
        _BFCL_SHA256,
        r"bfcl_eval/(data/[\w/]*multi_turn[\w/]*\.json|eval_checker/multi_turn_eval/func_source_code/\w+\.py)",
    ),
    "rotbench": Files(
        "https://raw.githubusercontent.com/Junjie-Ye/RoTBench/637e43ae9a978036774c92bb2ab11a83609e304b/Data/First_Turn",
        {"clean.json": 105, "slight.json": 210, "medium.json": 210, "heavy.json": 210, "union.json": 105},
    ),
    "toolrl": Files(
        "https://raw.githubusercontent.com/qiancheng0/ToolRL/8cee13ec0ca72f0461da372a93a6fd8140dbb840/dataset/rlla_4k",
        {"train.parquet": 3920, "test.parquet": 80},
    ),
}


def fetch(name: str, origin: str | Path | None = None) -> Path:
    """The folder that holds the data. Nothing is downloaded if it is there already, unless from `origin`."""
    if name not in DATA:
        raise CiprError(f"there is no data called {name!r}. {suggest(name, DATA)}")
    data, folder = DATA[name], cache_folder() / name
    receipt = folder / f".{data.version}"
    listed = receipt.read_text().split() if receipt.is_file() else []
    if not origin and listed and all((folder / path).is_file() for path in listed):
        return folder

    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".") as temporary:
        paths = data.unpack(str(origin) if origin else None, Path(temporary))
        for path in paths:
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (Path(temporary) / path).replace(folder / path)
    write_atomic(receipt, "\n".join(paths).encode())
    return folder


def _download(requirement: str, folder: Path) -> Path:
    """Through pip, which knows the user's index, proxy and certificates."""
    options = ["--no-deps", "--only-binary=:all:", "--ignore-requires-python", "--quiet"]
    command = [sys.executable, "-m", "pip", "download", *options, "--dest", str(folder), requirement]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        cause = next((line for line in reversed(done.stderr.splitlines()) if line.strip()), "")
        raise CiprError(
            f"pip could not download {requirement}: {cause}\n"
            "Get its wheel another way, and pass it with --from."
        )
    return next(folder.glob("*.whl"))
