"""From a manifest's sources to files, each with a format and a unique name."""

import glob
import itertools
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from ..core.errors import CiprError
from ..support.files import cache_folder, expand_home
from .containers import read_records
from .fetch import CACHE_SCHEME
from .manifest import Manifest, Source
from .output import is_built_file
from .sources import FORMATS, Format

_RECORDS_TO_DETECT = 100


@dataclass(frozen=True)
class Input:
    path: Path
    shown: str  # the path as the manifest would write it
    name: str
    format: str

    def reader(self) -> Format:
        return FORMATS[self.format](self.path)


def find_inputs(manifest: Manifest) -> tuple[list[Input], dict[str, str]]:
    """The files to read, and why each other file that a folder or glob matched is skipped."""
    inputs: dict[Path, Input] = {}
    skipped: dict[Path, tuple[str, str]] = {}
    for source in manifest.sources:
        found = [
            file
            for pattern in ([source.path] if isinstance(source.path, str) else source.path)
            for file in _match(pattern, source, manifest.folder, skipped)
        ]
        companions = {path for file in found for path in file.reader().companions()}
        found = [file for file in found if file.path not in companions]
        for file in found:
            if inputs.setdefault(file.path.resolve(), file) is not file:
                raise CiprError(f"{file.shown} is matched by more than one path of `sources`")
        for file in _named_apart(found) if source.name else ():
            name = source.name if len(found) == 1 else f"{source.name}/{file.name}"
            inputs[file.path.resolve()] = replace(file, name=str(name))
    used = inputs.keys() | {path.resolve() for file in inputs.values() for path in file.reader().companions()}
    return _named_apart(list(inputs.values())), dict(why for path, why in skipped.items() if path not in used)


def _match(pattern: str, source: Source, folder: Path, skipped: dict[Path, tuple[str, str]]) -> list[Input]:
    scheme = CACHE_SCHEME if pattern.startswith(CACHE_SCHEME) else ""
    root, relative = cache_folder() if scheme else folder, pattern.removeprefix(scheme)
    if "://" in relative:
        raise CiprError(f"{pattern}: only local paths and {CACHE_SCHEME} can be read")
    relative = str(expand_home(relative))
    matches = [relative] if (root / relative).exists() else glob.glob(relative, root_dir=root, recursive=True)  # noqa: PTH207
    if not matches:
        advice = (
            f"Run: cipr-data fetch {Path(relative).parts[0]}" if scheme else f"Looked in {root.resolve()}."
        )
        raise CiprError(f"{pattern}: no such file. {advice}")

    inputs, first_skipped = [], ""
    for name in sorted({file for match in matches for file in _files(root, Path(match))}):
        path, shown = root / name, scheme + os.fsencode(name.as_posix()).decode(errors="backslashreplace")
        if is_built_file(path):
            continue  # or a second build would read the first
        try:
            inputs.append(Input(path, shown, Path(shown).stem, _format(path, source.format)))
        except CiprError as error:
            if name == Path(relative):
                raise CiprError(f"{shown}: {error}") from None
            skipped[path.resolve()] = shown, str(error)
            first_skipped = first_skipped or f" ({shown}: {error})"
    if not inputs:
        raise CiprError(f"{pattern}: holds no readable data{first_skipped}")
    return inputs


def _files(root: Path, name: Path) -> Iterator[Path]:
    """A file, or a folder's files at any depth, less hidden ones."""
    if not (root / name).is_dir():
        yield name
    for parent, folders, files in os.walk(root / name):
        folders[:] = [folder for folder in folders if not folder.startswith(".")]
        inside = name / Path(parent).relative_to(root / name)
        yield from (inside / file for file in files if not file.startswith("."))


def _format(path: Path, wanted: str) -> str:
    if not path.is_file():
        raise CiprError("not a regular file")
    records, problems = [], []
    try:
        for raw in itertools.islice(read_records(path), _RECORDS_TO_DETECT):
            try:
                records.append(raw.parse())
            except CiprError as error:
                problems.append(f"record {raw.position.number}: {error}")
    except CiprError as error:  # if it holds data that we know, planning meets this again and fails
        problems.insert(0, str(error))
    if not records:
        raise CiprError(problems[0] if problems else "it has no records")
    candidates = FORMATS if wanted == "auto" else [wanted]
    votes = {name: sum(map(FORMATS[name].recognises, records)) for name in candidates}
    if not any(votes.values()):
        keys = ", ".join(list(records[0])[:8])
        raise CiprError(f"not in the format {' or '.join(candidates)}: its first record has the keys {keys}")
    return max(votes, key=votes.__getitem__)


def _named_apart(inputs: list[Input]) -> list[Input]:
    """Files of one name take as much of their written paths as it needs to tell them apart."""
    for depth in itertools.count(1):
        bearers = Counter(file.name for file in inputs)
        if len(bearers) == len(inputs):
            break
        inputs = [
            replace(file, name="/".join(file.shown.split("/")[-depth:])) if bearers[file.name] > 1 else file
            for file in inputs
        ]
    return inputs
