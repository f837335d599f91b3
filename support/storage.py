"""What we store: atomic writes, versioned JSON, and folders on this machine or at an fsspec URL."""

import contextlib
import hashlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from ..core.errors import CiprError
from .console import without_credentials

T = TypeVar("T")


class _Versioned(msgspec.Struct):
    format_version: int


def expand_home(path: str) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111  # pathlib's raises for an unknown ~user


def cache_folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("CIPR_CACHE") or Path(base) / "cipr")


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextlib.contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Gives a path to write to. A reader sees the old file or the new one, even with several writers."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomic(path: Path, data: bytes) -> None:
    with atomic_path(path) as partial:
        partial.write_bytes(data)


def json_bytes(value: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value)) + b"\n"


def write_json(path: Path, value: object) -> None:
    write_atomic(path, json_bytes(value))


def read_versioned(path: Path, kind: type[T], supported: int) -> T:
    return decode_versioned(path.read_bytes(), str(path), kind, supported)


def decode_versioned(data: bytes, path: str, kind: type[T], supported: int) -> T:
    """Decode a JSON file of ours. Its version is checked first, since a newer one may have any shape."""
    try:
        version = msgspec.json.decode(data, type=_Versioned).format_version
        if version > supported:
            raise CiprError(
                f"{path} has format version {version}, and this release reads up to {supported}: "
                "upgrade cipr-toolkit"
            )
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise CiprError(f"{path} is damaged, or was not written by cipr: {error}") from None


def is_url(place: object) -> bool:
    return "://" in str(place)


class Storage:
    """Files are named by their paths inside the folder, and each appears whole or not at all."""

    def __init__(self, place: str | Path) -> None:
        import fsspec

        self.place = str(place).rstrip("/") if is_url(place) else str(place)
        with self._explained():
            if is_url(place):
                self._fs, root = fsspec.url_to_fs(str(place), use_listings_cache=False)
            else:
                self._fs, root = fsspec.filesystem("file"), Path(place).absolute().as_posix()
        self._root = root.rstrip("/")
        self.local = Path(root) if "file" in self._fs.protocol else None
        self._visit = uuid.uuid4().hex

    def __reduce__(self) -> tuple[Any, ...]:
        # Another process has its own credentials, and its own working folder.
        return Storage, (self.local or self.place,)

    def __str__(self) -> str:
        return without_credentials(self.place)

    @property
    def mirror(self) -> Path:
        """Where this machine keeps its copies of the files."""
        return self.local or cache_folder() / "remote" / hashlib.sha256(self.place.encode()).hexdigest()[:16]

    def exists(self, name: str) -> bool:
        return bool(self._do("exists", name))

    def files(self, folder: str = "") -> list[str]:
        """At any depth."""
        return [path.removeprefix(self._root).lstrip("/") for path in self._do("find", folder)]

    def version(self, name: str) -> str:
        """Changes when the file does."""
        if "http" in self._fs.protocol:  # fsspec takes the web's files to be unchanging
            return str(self._do("info", name).get("ETag") or self._visit)
        return str(self._do("ukey", name))

    def read(self, name: str) -> bytes | None:
        with contextlib.suppress(FileNotFoundError):
            return bytes(self._do("cat_file", name))
        return None

    def sha256(self, name: str) -> str | None:
        with contextlib.suppress(FileNotFoundError), self._do("open", name) as file, self._explained():
            digest = hashlib.sha256()
            while block := file.read(2**22):
                digest.update(block)
            return digest.hexdigest()
        return None

    def download(self, name: str) -> Path:
        """A copy in `mirror`, which is kept for as long as the file stays the same."""
        path = self.mirror / name
        stamp = path.with_name(f".{path.name}.version")
        if not self.local:
            if ".." in Path(name).parts:
                raise CiprError(f"{self}/{name} leads out of its folder")
            version = self.version(name)
            if not (path.is_file() and stamp.is_file() and stamp.read_text() == version):
                path.parent.mkdir(parents=True, exist_ok=True)
                with atomic_path(path) as partial:
                    self._do("get_file", name, str(partial))
                stamp.write_text(version)
        return path

    def write(self, name: str, data: bytes) -> None:
        if self.local:
            (self.local / name).parent.mkdir(parents=True, exist_ok=True)
            write_atomic(self.local / name, data)
        else:
            self._do("pipe_file", name, data)

    def create(self, name: str, data: bytes) -> bool:
        """False if the file is there already."""
        with contextlib.suppress(FileExistsError):
            self._do("pipe_file", name, data, mode="create")
            return True
        return False

    def take(self, path: Path, name: str) -> None:
        """Move a file of this machine in. For a local folder, it must be on the same disk."""
        if self.local:
            (self.local / name).parent.mkdir(parents=True, exist_ok=True)
            path.replace(self.local / name)
        else:
            with self._explained():
                self._fs.put_file(str(path), f"{self._root}/{name}")
            path.unlink()

    def move(self, old: str, new: str) -> None:
        if self.local:
            self.take(self.local / old, new)
        else:
            self._do("cp_file", old, f"{self._root}/{new}")
            self._do("rm_file", old)

    def remove(self, name: str) -> None:
        """A file, or a work folder with all that it holds."""
        if self.local and (self.local / name).is_dir():
            shutil.rmtree(self.local / name, ignore_errors=True)
        else:
            for file in self.files(name):
                self._do("rm_file", file)

    def _do(self, action: str, name: str, *arguments: Any, **options: Any) -> Any:
        with self._explained():
            return getattr(self._fs, action)(f"{self._root}/{name}".rstrip("/"), *arguments, **options)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        """Each service's client has errors of its own. They are faults of the place, not of the data."""
        try:
            yield
        except Exception as error:
            if not is_url(self.place):
                raise
            kind = type(error) if type(error) in (FileNotFoundError, FileExistsError) else OSError
            raise kind(without_credentials(f"{self}: {error}")) from None
