"""The manifest: what to read, how to perturb it, and where to put it."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import UNSET, Meta, Struct

from ..core.errors import CiprError, suggest
from ..core.jsontext import Json
from ..support.config import ConfigNode
from ..support.imports import load_object
from ..support.storage import expand_home, is_url
from ..transforms import DEFAULT_STEPS, STEPS, Canonicalize, Step
from .paraphrases import with_table
from .readers.formats import FORMATS, Format
from .splits import SplitBy, Splits, is_split_name
from .suites import suite_perturbations
from .synthetic import Synthetic

VERSION = 2
DEFAULTS: Json = {
    "splits": None,
    "prepare": [],
    "canonicalize": True,
    "suite": [],
    "perturbations": {"twins": DEFAULT_STEPS},
}
_Text = Annotated[str, Meta(min_length=1)]
_SPLIT_NAMES = "use letters, digits and _, and any name but 'all'"
T = TypeVar("T", bound=Struct)


class Source(Struct, frozen=True, forbid_unknown_fields=True):
    path: Annotated[
        _Text | Annotated[list[_Text], Meta(min_length=1)] | None,
        Meta(description="Files, folders or globs."),
    ] = None
    format: Annotated[Any, Meta(description="A format's name, or `file.py:Class`.")] = "auto"
    name: Annotated[str | None, Meta(description="The rows' `source`, in place of the file's stem.")] = None
    license: Annotated[str | None, Meta(description="Shown in the card.")] = None
    citation: Annotated[str | None, Meta(description="Shown in the card.")] = None
    synthetic: Annotated[Synthetic | None, Meta(description="Templates, in place of `path`.")] = None
    tools: Annotated[_Text | None, Meta(description="A catalog for records that have no tools.")] = None
    columns: Annotated[
        dict[_Text, _Text],
        Meta(description="Where your fields are, as in `{messages: payload.dialog, role: from}`."),
    ] = {}
    where: Annotated[_Text | None, Meta(description="A DuckDB condition that records must meet.")] = None
    dedupe: Annotated[bool, Meta(description="Leave out repeats, across all sources that set this.")] = False
    limit: Annotated[Annotated[int, Meta(ge=1)] | None, Meta(description="The most records to keep.")] = None
    meta: Annotated[bool, Meta(description="Keep the records' other fields.")] = True
    split: Annotated[str | None, Meta(description="Put every sample in this split.")] = None


class Written(Struct, forbid_unknown_fields=True):
    """The keys of a manifest. Those typed `Any` have more than one form, and are read one by one."""

    sources: Annotated[list[Any], Meta(min_length=1, description="What to read.")]
    splits: Annotated[Any, Meta(description="Shares that add up to 1. Without them, all is `train`.")]
    prepare: Annotated[Any, Meta(description="Steps for both sides, run before canonicalizing.")]
    canonicalize: Annotated[Any, Meta(description="`false` keeps the real names.")]
    perturbations: Annotated[dict[str, Any], Meta(description="Lists of steps, by name.")]
    suite: Annotated[Any, Meta(description="Held-out perturbations to add.")]
    version: Annotated[int, Meta(description="In version 1, arguments get labels too by default.")] = VERSION
    seed: Annotated[int, Meta(description="Seeds every step.")] = 0
    split_by: Annotated[
        Literal["request", "tool", "source"] | SplitBy, Meta(description="What decides a sample's split.")
    ] = "request"
    donors: Annotated[list[_Text], Meta(description="Catalogs to borrow from, not the data.")] = []
    variants: Annotated[int, Meta(ge=1, description="Perturbed sides for each sample.")] = 1
    max_rejects: Annotated[float, Meta(ge=0, le=1, description="Fail if a larger share is unusable.")] = 0.05
    output: Annotated[str | None, Meta(description="A folder or an fsspec URL.")] = None


class WrittenPerturbation(Struct, forbid_unknown_fields=True):
    steps: Annotated[list[Any], Meta(description="Applied in order.")]
    group: Annotated[str | None, Meta(description="Holds it out of training, in this group.")] = None
    canonicalize: Annotated[Any, Meta(description="Overrides the manifest's.")] = UNSET


@dataclass(frozen=True)
class Perturbation:
    steps: tuple[Step, ...]
    group: str | None
    canonicalize: Canonicalize | None


@dataclass(frozen=True)
class Manifest:
    folder: Path  # what relative paths start from
    seed: int
    sources: tuple[Source, ...]  # in which `format` is a `Format`, or None for auto
    splits: Splits
    donors: tuple[str, ...]
    prepare: tuple[Step, ...]
    perturbations: dict[str, Perturbation]
    variants: int
    max_rejects: float
    output: str | None
    resolved: Json  # a manifest that says the same, with every default written out
    code: dict[str, str]  # the text of the user's files, as they were loaded
    spooled: dict[str, Path] = field(default_factory=dict)  # folders, by the paths of data in memory

    def folder_of(self, path: str) -> Path:
        return self.spooled.get(path, self.folder)

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker reads it afresh, which loads the user's code there without needing the files.
        return parse_manifest, (ConfigNode(self.resolved, "manifest"), self.folder, self.code)


def load_manifest(manifest: str | Path | Mapping[str, Any]) -> Manifest:
    if isinstance(manifest, Mapping):
        return parse_manifest(ConfigNode(manifest, "manifest"), Path())
    return parse_manifest(ConfigNode.load(Path(manifest)), Path(manifest).parent)


def parse_manifest(root: ConfigNode, folder: Path, code: Mapping[str, str] = {}) -> Manifest:
    root, plugins = root.with_value(DEFAULTS | root.read(dict)), Plugins(folder, dict(code))
    if root.value.get("version", VERSION) not in (1, VERSION):
        raise root["version"].error(f"this release reads versions 1 and {VERSION} only")
    written = root.read(Written)
    sources, sources_resolved = zip(
        *(_source(item, plugins) for item in root["sources"].items()), strict=True
    )
    for index, source in enumerate(sources):
        if source.name and source.name in (earlier.name for earlier in sources[:index]):
            raise root["sources"][index]["name"].error("another source has this name: list both paths in one")
    splits, splits_resolved = _splits(root["splits"], written.split_by)
    prepare, prepare_resolved = plugins.steps(root["prepare"])
    canonicalize = _canonicalize(root["canonicalize"], written.version)

    listed = {name: root["perturbations"][name] for name in written.perturbations}
    listed |= {name: node for name, node in suite_perturbations(root["suite"]) if name not in listed}
    if not listed:
        raise root["perturbations"].error("list at least one, or name a `suite`")
    perturbations, perturbations_resolved = {}, {}
    for name, node in listed.items():
        if name == "original" or not re.fullmatch(r"\w[\w-]*", name, re.ASCII):
            raise node.error("use letters, digits, _ and -, and any name but 'original'")
        perturbations[name], perturbations_resolved[name] = _perturbation(
            node, plugins, canonicalize, written.version
        )

    resolved_manifest = {
        "version": written.version,
        "seed": written.seed,
        "sources": sources_resolved,
        "splits": splits_resolved,
        "split_by": written.split_by,
        "donors": written.donors,
        "prepare": prepare_resolved,
        "canonicalize": canonicalize or False,
        "perturbations": perturbations_resolved,
        "variants": written.variants,
        "max_rejects": written.max_rejects,
    }
    output = written.output
    return Manifest(
        folder=folder,
        seed=written.seed,
        sources=sources,
        splits=splits,
        donors=tuple(written.donors),
        prepare=prepare,
        perturbations=perturbations,
        variants=written.variants,
        max_rejects=written.max_rejects,
        output=output if not output or is_url(output) else os.path.normpath(folder / expand_home(output)),
        resolved=msgspec.json.decode(msgspec.json.encode(resolved_manifest, enc_hook=str)),
        code=plugins.code,
    )


def _source(node: ConfigNode, plugins: "Plugins") -> tuple[Source, Source]:
    """The source, and its long form."""
    is_short = isinstance(node.value, str)
    if isinstance(node.value, Mapping) and node.value.get("synthetic") is not None:
        node["synthetic"].read(Synthetic)  # on its own, for advice on a misspelt option
    source = (node.with_value({"path": node.value}) if is_short else node).read(Source)
    if (source.path is None) == (source.synthetic is None):
        raise node.error("give `path` or `synthetic`, not both" if source.path else "missing the key `path`")
    if source.split is not None and not is_split_name(source.split):
        raise node["split"].error(_SPLIT_NAMES)
    if source.format == "auto":
        return msgspec.structs.replace(source, format=None), source
    name, reader = plugins.load(node["format"], Format, {name: type(each) for name, each in FORMATS.items()})
    long = {name: reader} if reader.__struct_fields__ else name
    return msgspec.structs.replace(source, format=reader), msgspec.structs.replace(source, format=long)


def _perturbation(
    node: ConfigNode, plugins: "Plugins", canonicalize: Canonicalize | None, version: int
) -> tuple[Perturbation, Json]:
    """The perturbation, and its long form. `canonicalize` is the manifest's, which it may override."""
    is_short = not isinstance(node.value, Mapping)
    written = WrittenPerturbation(node.read(list)) if is_short else node.read(WrittenPerturbation)
    steps, steps_resolved = plugins.steps(node if is_short else node["steps"])
    if written.canonicalize is not UNSET:
        canonicalize = _canonicalize(node["canonicalize"], version)
    resolved = {"steps": steps_resolved, "group": written.group, "canonicalize": canonicalize or False}
    return Perturbation(steps, written.group, canonicalize), resolved


def _splits(node: ConfigNode, by: str | SplitBy) -> tuple[Splits, Any]:
    """Shares, or only names where the data says which split each record belongs to."""
    if node.value is None:
        if by not in ("request", "source"):
            raise node.error("`split_by` needs them, as in {train: 0.9, test: 0.1}")
        return (Splits(by), None) if by == "source" else _splits(node.with_value({"train": 1.0}), by)
    if isinstance(node.value, list) and by not in ("request", "tool"):
        for item in node.items():
            if not is_split_name(item.read(str)):
                raise item.error(_SPLIT_NAMES)
        return Splits(by, tuple(node.value)), node.value
    shares = {name: node[name].read(float) for name in node.read(dict[str, Any])}
    for name, share in shares.items():
        if not is_split_name(name):
            raise node[name].error(_SPLIT_NAMES)
        if not share > 0:
            raise node[name].error("a share should be above 0")
    if not math.isclose(sum(shares.values()), 1, abs_tol=1e-6):
        raise node.error(f"the shares should add up to 1, not {sum(shares.values()):g}")
    if by == "source":
        raise node.error("with `split_by: source` there are no shares: leave `splits` out")
    return Splits(by, tuple(shares), shares), shares


def _canonicalize(node: ConfigNode, version: int) -> Canonicalize | None:
    defaults = {"arguments": True} if version == 1 else {}
    if isinstance(node.value, Mapping):
        return node.with_value({**defaults, **node.value}).read(Canonicalize)
    return node.with_value(defaults).read(Canonicalize) if node.read(bool) else None


@dataclass(frozen=True)
class Plugins:
    """Steps and formats are written alike: ours by name, the user's as `file.py:Class`, with any options."""

    folder: Path
    code: dict[str, str]

    def steps(self, node: ConfigNode) -> tuple[tuple[Step, ...], list[Json]]:
        """The steps, and their long form."""
        named = [self.load(item, Step, STEPS) for item in node.items()]
        return tuple(with_table(step, self.folder) for _, step in named), [
            {name: step} for name, step in named
        ]

    def load(self, node: ConfigNode, base: type[T], ours: Mapping[str, type[T]]) -> tuple[str, T]:
        noun = base.__name__.lower()
        if isinstance(given := node.value, base):
            name = next((name for name, kind in ours.items() if kind is type(given)), None)
            if name is None:
                return f"{type(given).__module__}:{type(given).__qualname__}", given
            node = node.with_value({name: msgspec.to_builtins(given)})  # constructing one checks nothing
        if isinstance(node.value, str):
            node = node.with_value({node.value: None})
        if not isinstance(node.value, Mapping) or len(node.value) != 1:
            raise node.error(f"a {noun} is a name, or `name: {{option: value}}`")
        (name,) = node.read(dict[str, Any])
        if name not in ours and ":" not in name:
            raise node.error(f"unknown {noun} {name!r}. {suggest(name, ours)}")
        try:
            kind = ours.get(name) or load_object(name, self.folder, self.code)
        except CiprError as error:
            raise node.error(str(error)) from error
        if not (isinstance(kind, type) and issubclass(kind, base)):
            package = ".".join(base.__module__.split(".")[:2])
            raise node.error(f"{name} should be a subclass of {package}.{base.__name__}")
        options = node[name]
        return name, options.with_value({} if options.value is None else options.value).read(kind)
