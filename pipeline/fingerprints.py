"""Keys for finished work. Each is the hash of all that the work depends on, so nothing stale is reused."""

import ast
import functools
import hashlib
import importlib.metadata
import importlib.util
import sys
import sysconfig
import uuid
from collections.abc import Iterable, Iterator, Mapping
from importlib.machinery import ModuleSpec
from pathlib import Path

import msgspec

from .. import core, transforms
from ..core.records import Tool
from .manifest import Manifest
from .readers.inputs import Input

_LIBRARIES = ("cipr-toolkit", "pyarrow", "msgspec", "faker", "phonenumbers", "duckdb")
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def digest(*parts: object) -> str:
    return hashlib.sha256(msgspec.json.encode(parts, enc_hook=str)).hexdigest()[:32]


def _listed(tools: Iterable[Tool]) -> list[object]:
    return [(tool.name, tool.description, tool.parameters, *[True] * tool.strict) for tool in tools]


@functools.cache
def release() -> str:
    """Our source as well as our version, since installs from git share one."""
    folders = [Path(str(file)).parent for file in (core.__file__, transforms.__file__, __file__)]
    files = [
        file for folder in folders for file in sorted(folder.rglob("*")) if file.suffix in (".py", ".yaml")
    ]
    return digest([importlib.metadata.version(name) for name in _LIBRARIES], [f.read_bytes() for f in files])


def plan_key(
    manifest: Manifest, inputs: list[Input], donor_catalog: tuple[Tool, ...], limit: int | None
) -> str:
    """Of what the perturbations share: the samples, their splits, the rejects and the donors."""
    written = manifest.resolved
    # A record whose names clash under one set of options is rejected from every config.
    options = sorted({digest(p.canonicalize) for p in manifest.perturbations.values() if p.canonicalize})
    return digest(
        release(),
        [
            {k: v for k, v in source.items() if k not in ("license", "citation")}
            for source in written["sources"]
        ],
        [written[key] for key in ("seed", "splits", "split_by", "prepare", "variants")],
        _code(_shared_plugins(manifest)),
        _tables(manifest.prepare),
        [list(map(_identity, inputs)), options, _listed(donor_catalog), limit],
    )


def config_key(manifest: Manifest, plan: str, name: str) -> str:
    written, steps = manifest.resolved["perturbations"][name], manifest.perturbations[name].steps
    return digest(plan, name, written["steps"], written["canonicalize"], _code(steps), _tables(steps))


def slice_keys(
    configs: Mapping[str, str], donors: Mapping[str, Iterable[Tool]], slices: Iterable[object]
) -> list[dict[str, str]]:
    """For each slice, the key of each perturbation's work on it."""
    lent = digest({split: _listed(tools) for split, tools in donors.items()})
    return [{name: digest(key, lent, part) for name, key in configs.items()} for part in slices]


def runs_own_code(manifest: Manifest, name: str) -> bool:
    """Then its key may lack something, since the user's code can read any file, variable or service."""
    return bool(_own_classes([*_shared_plugins(manifest), *manifest.perturbations[name].steps]))


def _shared_plugins(manifest: Manifest) -> list[object]:
    return [*manifest.prepare, *(source.format for source in manifest.sources if source.format)]


def _own_classes(plugins: Iterable[object]) -> list[type]:
    return [type(plugin) for plugin in plugins if not type(plugin).__module__.startswith("cipr.")]


def _tables(steps: Iterable[object]) -> list[object]:
    return [step.table for step in steps if isinstance(step, transforms.Paraphrase)]


def _identity(file: Input) -> list[object]:
    reader = file.reader
    hashes = [(str(watched.name), watched.sha256) for watched in file.watched()]
    return [reader.shown, reader.name, reader.format, reader.split, _listed(reader.catalog), *hashes]


def _code(plugins: Iterable[object]) -> list[str]:
    """The user's modules that define these steps or readers, and those of theirs that they import."""
    kinds = _own_classes(plugins)
    try:
        if any("<locals>" in kind.__qualname__ for kind in kinds):
            raise OSError("it may depend on the variables around it")
        pending = [(kind.__module__, sys.modules[kind.__module__].__loader__) for kind in kinds]
        texts: dict[str, str] = {}
        while pending:
            name, loader = pending.pop()
            # A manifest's own file has a loader that holds the very text that runs.
            if (text := getattr(loader, "get_source", lambda _: None)(name)) is None:
                raise OSError("it has no source")
            texts[name] = text
            pending += [
                (spec.name, spec.loader) for spec in _own_imports(name, text) if spec.name not in texts
            ]
    except (OSError, ImportError, KeyError, SyntaxError):
        return [uuid.uuid4().hex]  # what cannot be told from another version of itself is never reused
    return sorted(texts.values())


def _own_imports(module: str, text: str) -> Iterator[ModuleSpec]:
    """The modules that `text` imports anywhere, less ours and the installed ones."""
    package = getattr(sys.modules.get(module), "__package__", None) or module.rpartition(".")[0]
    for node in ast.walk(ast.parse(text)):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import | ast.ImportFrom) else []
        if isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{base}.{name}" for name in names]
        for parts in (name.split(".") for name in names if not name.startswith("cipr.")):
            for length in range(1, len(parts) + 1):
                try:
                    spec = importlib.util.find_spec(".".join(parts[:length]))
                except (ImportError, ValueError):
                    break  # the rest names something inside the module
                if spec and spec.origin:
                    if spec.origin.startswith(_INSTALLED) or not spec.origin.endswith(".py"):
                        break
                    yield spec
