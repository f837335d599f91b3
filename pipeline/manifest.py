"""The manifest: what to read, how to perturb it, and where to put it."""

import math
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import UNSET, Meta, Struct

from ..core.errors import CiprError, suggest
from ..core.jsontext import Json
from ..support.files import expand_home
from ..support.plugins import load_object
from ..support.settings import Setting
from ..transforms import STEPS, Canonicalize, Step
from .sources import FORMATS
from .suites import SUITES, Entry

VERSION = 1
_DEFAULTS = {
    "splits": {"train": 1.0},
    "prepare": [],
    "canonicalize": True,
    "suite": [],
    "perturbations": {"twins": ["add_twins", "relabel", "shuffle_tools", "shuffle_arguments"]},
}
_Text = Annotated[str, Meta(min_length=1)]


class Source(Struct, frozen=True):
    path: _Text | Annotated[list[_Text], Meta(min_length=1)]
    format: str = "auto"
    name: str | None = None
    license: str | None = None
    citation: str | None = None


class _Written(Struct):
    """The keys of a manifest. Those typed `Any` have more than one form, and are read one by one."""

    sources: Annotated[list[Any], Meta(min_length=1)]
    splits: Any
    prepare: Any
    canonicalize: Any
    perturbations: dict[str, Any]
    suite: Any
    version: int = VERSION
    seed: int = 0
    variants: Annotated[int, Meta(ge=1)] = 1
    max_rejects: Annotated[float, Meta(ge=0, le=1)] = 0.05
    output: str | None = None


class _WrittenPerturbation(Struct):
    steps: list[Any]
    group: str | None = None
    canonicalize: Any = UNSET


@dataclass(frozen=True)
class Perturbation:
    steps: tuple[Step, ...]
    group: str | None
    canonicalize: Canonicalize | None


@dataclass(frozen=True)
class Manifest:
    folder: Path  # what relative paths start from
    seed: int
    sources: tuple[Source, ...]
    splits: dict[str, float]
    prepare: tuple[Step, ...]
    perturbations: dict[str, Perturbation]
    variants: int
    max_rejects: float
    output: Path | None
    resolved: Json  # a manifest that says the same, with every default written out

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker reads it afresh, which loads the user's steps there.
        return parse_manifest, (Setting(self.resolved, "manifest"), self.folder)


def load_manifest(manifest: str | Path | Mapping[str, Any]) -> Manifest:
    if isinstance(manifest, Mapping):
        return parse_manifest(Setting(manifest, "manifest"), Path())
    return parse_manifest(Setting.load(Path(manifest)), Path(manifest).parent)


def parse_manifest(root: Setting, folder: Path) -> Manifest:
    root = root.holding(_DEFAULTS | root.read(dict))
    if root.value.get("version", VERSION) != VERSION:
        raise root["version"].error(f"this release reads version {VERSION} only")
    written = root.read(_Written)
    sources = tuple(map(_source, root["sources"].items()))
    for index, source in enumerate(sources):
        if source.name and source.name in (earlier.name for earlier in sources[:index]):
            raise root["sources"][index]["name"].error("another source has this name: list both paths in one")
    splits = _splits(root["splits"])
    prepare, prepare_resolved = _steps(root["prepare"], folder)
    canonicalize = _canonicalize(root["canonicalize"])

    listed = {name: root["perturbations"][name] for name in written.perturbations}
    listed |= {name: setting for name, setting in _suites(root["suite"]) if name not in listed}
    if not listed:
        raise root["perturbations"].error("list at least one, or name a `suite`")
    perturbations, perturbations_resolved = {}, {}
    for name, setting in listed.items():
        if name == "original" or not re.fullmatch(r"\w[\w-]*", name, re.ASCII):
            raise setting.error("use letters, digits, _ and -, and any name but 'original'")
        is_short = not isinstance(setting.value, Mapping)
        long = _WrittenPerturbation(setting.read(list)) if is_short else setting.read(_WrittenPerturbation)
        steps, resolved = _steps(setting if is_short else setting["steps"], folder)
        own = canonicalize if long.canonicalize is UNSET else _canonicalize(setting["canonicalize"])
        perturbations[name] = Perturbation(steps, long.group, own)
        perturbations_resolved[name] = {"steps": resolved, "group": long.group, "canonicalize": own or False}

    resolved_manifest = {
        "version": VERSION,
        "seed": written.seed,
        "sources": sources,
        "splits": splits,
        "prepare": prepare_resolved,
        "canonicalize": canonicalize or False,
        "perturbations": perturbations_resolved,
        "variants": written.variants,
        "max_rejects": written.max_rejects,
    }
    return Manifest(
        folder=folder,
        seed=written.seed,
        sources=sources,
        splits=splits,
        prepare=prepare,
        perturbations=perturbations,
        variants=written.variants,
        max_rejects=written.max_rejects,
        output=Path(os.path.normpath(folder / expand_home(written.output))) if written.output else None,
        resolved=msgspec.json.decode(msgspec.json.encode(resolved_manifest, enc_hook=str)),
    )


def _source(setting: Setting) -> Source:
    is_short = isinstance(setting.value, str)
    source = (setting.holding({"path": setting.value}) if is_short else setting).read(Source)
    if source.format not in ("auto", *FORMATS):
        raise setting["format"].error(f"unknown format. {suggest(source.format, ('auto', *FORMATS))}")
    return source


def _splits(setting: Setting) -> dict[str, float]:
    splits = {name: setting[name].read(float) for name in setting.read(dict[str, Any])}
    for name, share in splits.items():
        if name == "all" or not re.fullmatch(r"\w+", name, re.ASCII):  # the rules of `datasets`
            raise setting[name].error("use letters, digits and _, and any name but 'all'")
        if not share > 0:
            raise setting[name].error("a share should be above 0")
    if not math.isclose(sum(splits.values()), 1, abs_tol=1e-6):
        raise setting.error(f"the shares should add up to 1, not {sum(splits.values()):g}")
    return splits


def _suites(setting: Setting) -> Iterator[tuple[str, Setting]]:
    """The perturbations of one suite, a list of them, or a map from them to options for their steps."""
    is_map = isinstance(setting.value, Mapping)
    names = [setting.value] if isinstance(setting.value, str) else setting.read(dict if is_map else list[str])
    for suite in names:
        if suite not in SUITES:
            raise setting.error(f"unknown suite {suite!r}. {suggest(suite, SUITES)}")
        given = _step_options(setting[suite], SUITES[suite]) if is_map else {}
        for name, group, step, varied in SUITES[suite]:
            options = varied | given.get(step, {})
            yield name, setting.holding({"steps": [{step: options}], "group": group, "canonicalize": False})


def _step_options(setting: Setting, entries: list[Entry]) -> dict[str, Json]:
    """They are checked here, so that an error has its line."""
    given = {} if setting.value is None else setting.read(dict[str, Json])
    varied = {entry.step: entry.options for entry in entries}
    for step, options in given.items():
        if step not in varied:
            raise setting[step].error(f"the suite has no such step. {suggest(step, varied)}")
        if fixed := options.keys() & varied[step].keys():
            raise setting[step][min(fixed)].error("the suite varies this option")
        setting[step].holding(varied[step] | options).read(STEPS[step])
    return given


def _canonicalize(setting: Setting) -> Canonicalize | None:
    if isinstance(setting.value, Mapping):
        return setting.read(Canonicalize)
    return Canonicalize() if setting.read(bool) else None


def _steps(setting: Setting, folder: Path) -> tuple[tuple[Step, ...], list[Json]]:
    """The steps, and their long form."""
    named = [_step(item, folder) for item in setting.items()]
    return tuple(step for _, step in named), [{name: step} for name, step in named]


def _step(setting: Setting, folder: Path) -> tuple[str, Step]:
    if isinstance(step := setting.value, Step):
        name, kind = step.step_name(), type(step)
        return name if STEPS.get(name) is kind else f"{kind.__module__}:{kind.__qualname__}", step
    if isinstance(setting.value, str):
        setting = setting.holding({setting.value: None})
    if not isinstance(setting.value, Mapping) or len(setting.value) != 1:
        raise setting.error("a step is a name, or `name: {option: value}`")
    (name,) = setting.read(dict[str, Any])
    if name not in STEPS and ":" not in name:
        raise setting.error(f"unknown step {name!r}. {suggest(name, STEPS)}")
    try:
        kind = STEPS.get(name) or load_object(name, folder)
    except CiprError as error:
        raise setting.error(str(error)) from error
    if not (isinstance(kind, type) and issubclass(kind, Step)):
        raise setting.error(f"{name} should be a subclass of cipr.transforms.Step")
    options = setting[name]
    return name, options.holding({} if options.value is None else options.value).read(kind)
