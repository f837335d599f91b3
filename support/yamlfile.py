"""Reading YAML without its surprises, and remembering the line of each key."""

import re
from pathlib import Path
from typing import Any

import yaml

from ..core.errors import CiprError

MAX_BYTES = 2**20
Keys = tuple[str | int, ...]

_TAG = "tag:yaml.org,2002:"


class _Loader(yaml.SafeLoader):
    """`on`, `no`, `010` and dates are text, and `1e-4` is a number."""


_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag in (f"{_TAG}null", f"{_TAG}merge")]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
for _kind, _pattern in {
    "bool": r"(?i:true|false)",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]+)?",
}.items():
    _Loader.add_implicit_resolver(_TAG + _kind, re.compile(f"{_pattern}$"), None)


def read_yaml(path: Path) -> tuple[Any, dict[Keys, int]]:
    """The file's value, and the line on which each part of it stands."""
    with path.open("rb") as file:
        text = file.read(MAX_BYTES + 1)
    if len(text) > MAX_BYTES:
        raise CiprError(f"{path}: larger than the limit of 1 MB")
    try:
        loader = _Loader(text)
        root = loader.get_single_node()
        if root is None:
            return {}, {}
        lines = _lines(root, path)
        return loader.construct_document(root), lines
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        raise CiprError(f"{path}{line}: invalid YAML: {error.problem}") from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, RecursionError) as error:
        raise CiprError(f"{path}: invalid YAML: {str(error).splitlines()[0]}") from None


def _lines(root: yaml.Node, path: Path) -> dict[Keys, int]:
    lines: dict[Keys, int] = {}
    pending: list[tuple[Keys, yaml.Node]] = [((), root)]
    size = 0
    while pending:
        keys, node = pending.pop()
        size += 1 + len(keys) + len(node.value)
        if size > MAX_BYTES:
            raise CiprError(f"{path}: its aliases expand past the limit of 1 MB")
        if isinstance(node, yaml.ScalarNode):
            # JSON writes an emoji as two escapes, which PyYAML leaves apart.
            node.value = node.value.encode("utf-16", "surrogatepass").decode("utf-16")
            continue
        is_map = isinstance(node, yaml.MappingNode)
        for index, item in enumerate(node.value):
            head, child = item if is_map else (item, item)
            line = head.start_mark.line + 1
            if is_map and not isinstance(head, yaml.ScalarNode):
                raise CiprError(f"{path}:{line}: a key should be a plain name")
            below = (*keys, head.value if is_map else index)
            if below in lines:
                raise CiprError(f"{path}:{line}: the key {head.value!r} is given twice")
            lines[below] = line
            pending.append((below, child))
    return lines
