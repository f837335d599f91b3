"""Environments and faults by name."""

import importlib
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import get_args

import msgspec

from ..core.errors import CiprError, explain
from ..core.jsontext import Json, dumps
from ..core.linking import anchor
from ..core.records import Origin, Sample, Tool
from ..core.sharing import shared
from ..support.imports import load_object
from ..transforms import DEFAULT_STEPS, STEPS, Step
from . import drift_bench
from .environment import Environment, Environments
from .faults import Alteration, AlterInput, ErrorKind, Target, TransientError
from .personas import Persona
from .records import Task
from .runner import Fault, Perturbation

FAULTS: dict[str, type[Fault]] = {
    "transient_error": TransientError,
    "alter_input": AlterInput,
    "input_fault": drift_bench.InputFault,
    "persona": Persona,
}
FAULT_SUITES: dict[str, list[Perturbation]] = {
    "runtime-errors": [
        Perturbation(f"error-{kind.replace('_', '-')}", fault=TransientError(kind), group="runtime-errors")
        for kind in get_args(ErrorKind)
    ],
    "altered-inputs": [
        Perturbation(f"{target}-{kind}", fault=AlterInput(target, kind), group=f"altered-{target}s")
        for target in get_args(Target)
        for kind in get_args(Alteration)
    ],
    **drift_bench.SUITES,
}


def load_environment(name: str) -> Environments:
    """Each built-in kind has a module with a function `load`, which is imported only when it is needed."""
    kind, _, part = name.partition(":")
    if name.lower().endswith((".yaml", ".yml")):
        kind, part = "mcp", name
    elif kind not in ("bfcl", "tau2"):
        if not part:
            raise CiprError(
                f"unknown environment {name!r}: give bfcl:base or the like, tau2:airline, tau2:retail, "
                "an MCP server's YAML file, or file.py:Class"
            )
        own = load_object(name, Path())
        if not (isinstance(own, type) and issubclass(own, Environment)):
            raise CiprError(f"{name} should be a subclass of cipr.episodes.Environment")
        return own
    environments: Environments = importlib.import_module(f".{kind}", __package__).load(part)
    return environments


def load_tasks(environments: Environments) -> list[Task]:
    try:
        tasks = list(environments().tasks())
    except Exception as error:
        raise CiprError(f"cannot list the environment's tasks: {explain(error)}") from error
    if not (tasks and all(isinstance(task, Task) for task in tasks)):
        raise CiprError("the environment's `tasks` should give one or more of cipr.episodes.Task")
    schemas: dict[str, Json] = {}
    tasks = [task.replace(id=str(task.id), sample=_anchored(task.sample, schemas)) for task in tasks]
    ((commonest, count),) = Counter(task.id for task in tasks).most_common(1)
    if count > 1:
        raise CiprError(f"{count} tasks have the id {commonest!r}")
    for task in tasks:
        if not (task.brief or task.requests):
            raise CiprError(f"task {task.id} has neither a user's message nor a brief")
        if strays := task.sample.undeclared_names():
            raise CiprError(f"task {task.id} calls {min(strays)!r}, which is not among its tools")
    return tasks


def own_code(name: str) -> bytes:
    """The file that defines a user's environment. Others have none."""
    files = (path for path in map(Path, (name, name.rpartition(":")[0])) if path.is_file())
    return next(map(Path.read_bytes, files), b"")


def default_steps() -> list[Step]:
    """Those that make a dataset's perturbed side, if its manifest names none."""
    written = ({each: {}} if isinstance(each, str) else each for each in DEFAULT_STEPS)
    return [msgspec.convert(options, STEPS[name]) for each in written for name, options in each.items()]


def donors_of(tasks: Iterable[Task]) -> list[Tool]:
    """What steps may borrow: each of the tasks' tools once."""
    return list(
        {tool.name: tool.replace(origin=Origin()) for task in tasks for tool in task.sample.tools}.values()
    )


def _anchored(sample: Sample, schemas: dict[str, Json]) -> Sample:
    """Equal schemas become one object, so that what is worked out from it is kept."""

    def with_shared(tool: Tool) -> Tool:
        if (text := dumps(tool.parameters)) not in schemas:
            schemas[text] = shared(tool.parameters)
        return tool.replace(parameters=schemas[text])

    return anchor(sample.replace(tools=tuple(map(with_shared, sample.tools))))
