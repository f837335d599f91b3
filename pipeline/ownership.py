"""Whose dataset a folder holds, so that a build replaces only its own."""

import os
from pathlib import Path

from msgspec import Struct

from ..core.jsontext import Json
from ..support.storage import Storage, decode_versioned, json_bytes
from .keys import digest
from .output import OWNER

FORMAT_VERSION = 1


class Owner(Struct, frozen=True, kw_only=True):
    """The manifest that a dataset was built from, which stays the same when it is edited."""

    format_version: int = FORMAT_VERSION
    name: str
    place: str  # a hash, since the dataset may be shared


def owner_of(manifest: Path, out: Storage) -> Owner:
    """Its place is taken from the output, so the two may move together. For a URL, its folder's name is."""
    path = manifest.resolve()
    start = (
        out.local.resolve() if out.local and out.local.resolve().drive == path.drive else path.parent.parent
    )
    name = os.fsencode(path.name).decode(errors="backslashreplace")
    return Owner(name=name, place=digest(os.fsencode(os.path.relpath(path, start))))


def stored_owner(out: Storage) -> Owner | None:
    data = out.read(OWNER)
    return None if data is None else decode_versioned(data, f"{out}/{OWNER}", Owner, FORMAT_VERSION)


def store_owner(out: Storage, owner: Owner | None) -> None:
    if owner is None:
        out.remove(OWNER)
    elif out.read(OWNER) != json_bytes(owner):
        out.write(OWNER, json_bytes(owner))


def named_sources(manifest: Json) -> set[str]:
    """By these a manifest is known where no file is on record."""
    named = (source.get("path") or source.get("tools") or "synthetic" for source in manifest["sources"])
    return {path for paths in named for path in (paths if isinstance(paths, list) else [paths])}
