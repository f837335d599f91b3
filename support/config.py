"""Manifests and recipes: YAML without its surprises, as typed values, with errors that point at the key."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin

import msgspec
import yaml

from ..core.errors import CiprError, suggest
from ..core.jsontext import MAX_DEPTH, TOO_DEEP
from .console import COMMAND_LINE, as_flag

T = TypeVar("T")

_PLAIN_WORDS = {
    "`object`": "a map",
    "`array`": "a list",
    "`str`": "text",
    "`null`": "nothing",
    "`bool`": "true or false",
}
MAX_BYTES = 2**20
Keys = tuple[str | int, ...]

_TAG = "tag:yaml.org,2002:"


@dataclass(frozen=True)
class ConfigNode:
    """A value, and where it was written."""

    value: Any
    file: str
    keys: Keys = ()
    lines: Mapping[Keys, int] = field(default_factory=dict)

    @classmethod
    def load(cls, path: Path) -> "ConfigNode":
        value, lines = read_yaml(path)
        return cls(value, str(path), (), lines)

    def __getitem__(self, key: str | int) -> "ConfigNode":
        return replace(self, value=self.value[key], keys=(*self.keys, key))

    def with_value(self, value: object) -> "ConfigNode":
        return replace(self, value=value)

    def items(self) -> list["ConfigNode"]:
        return [self[index] for index in range(len(self.read(list)))]

    def error(self, cause: str) -> CiprError:
        if self.file == COMMAND_LINE and self.keys:
            return CiprError(f"{as_flag(str(self.keys[0]))}: {cause}")
        known = (
            self.lines[self.keys[:n]] for n in range(len(self.keys), 0, -1) if self.keys[:n] in self.lines
        )
        line = next((f":{number}" for number in known), "")
        key = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in self.keys).lstrip(".")
        return CiprError(": ".join(filter(None, (self.file + line, key, cause))))

    def read(self, kind: type[T]) -> T:
        fields = {}
        if isinstance(kind, type) and issubclass(kind, msgspec.Struct) and isinstance(self.value, Mapping):
            fields = {field.name: field.type for field in msgspec.structs.fields(kind)}
            for key in self.value:
                if key not in fields:
                    advice = suggest(key, fields) if fields else "There are no options here."
                    raise self[key].error(f"unknown key. {advice}")
        try:
            return msgspec.convert(self.value, kind)
        except msgspec.ValidationError as error:
            raise self._explained(str(error), fields) from None

    def _explained(self, message: str, fields: dict[str, Any]) -> CiprError:
        cause, _, where = message.partition(" - at `")
        keys = [name or int(index) for name, index in re.findall(r"\.(\w+)|\[(\d+)\]", where)]
        place = self
        for key in keys:
            place = place[key]
        if cause.startswith("Invalid enum value") and keys:
            return place.error(
                f"unknown value {place.value!r}. {suggest(place.value, _choices(fields[str(keys[0])]))}"
            )
        for jargon, plain in _PLAIN_WORDS.items():
            cause = cause.replace(jargon, plain)
        cause = cause.replace("Object missing required field", "missing the key")
        return place.error(cause[:1].lower() + cause[1:])


def _choices(kind: Any) -> list[str]:
    if get_origin(kind) is Literal:
        return [str(choice) for choice in get_args(kind)]
    return [choice for part in get_args(kind) for choice in _choices(part)]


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


class YamlError(CiprError):
    def __init__(self, cause: str, mark: yaml.Mark | None = None) -> None:
        self.cause, self.line = cause, mark.line + 1 if mark else None
        super().__init__(f"line {self.line}: {cause}" if mark else cause)


def read_yaml(path: Path) -> tuple[Any, dict[Keys, int]]:
    """The file's value, and the line on which each part of it stands."""
    with path.open("rb") as file:
        text = file.read(MAX_BYTES + 1)
    if len(text) > MAX_BYTES:
        raise CiprError(f"{path}: larger than the limit of 1 MB")
    try:
        value, root = _parse(text, MAX_BYTES, text_keys=False)
    except YamlError as error:
        raise CiprError(f"{path}{f':{error.line}' if error.line else ''}: {error.cause}") from None
    return value, dict(_lines(root, ())) if root else {}


def parse_yaml(text: str, max_bytes: int) -> Any:
    """The value of YAML that stands for JSON, so that a key such as `200` or `true` is text."""
    return _parse(text, max_bytes, text_keys=True)[0]


def _parse(text: str | bytes, max_bytes: int, *, text_keys: bool) -> tuple[Any, yaml.Node | None]:
    try:
        loader = _Loader(text)
        root = loader.get_single_node()
        if root is None:
            return {}, None
        _Inspector(max_bytes, text_keys).measure(root)
        return loader.construct_document(root), root
    except yaml.MarkedYAMLError as error:
        raise YamlError(f"invalid YAML: {error.problem}", error.problem_mark) from None
    except RecursionError:
        raise YamlError(f"invalid YAML: {TOO_DEEP}") from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, TypeError, OverflowError) as error:
        raise YamlError("invalid YAML: " + str(error).partition("\n")[0]) from None


class _Inspector:
    """Checks each node once, however many aliases lead to it."""

    def __init__(self, max_bytes: int, text_keys: bool) -> None:
        self._max_bytes, self._text_keys = max_bytes, text_keys
        self._extents: dict[yaml.Node, tuple[int, int]] = {}

    def measure(self, node: yaml.Node) -> tuple[int, int]:
        """The node's size and depth once its aliases are expanded."""
        if node not in self._extents:
            self._extents[node] = self._max_bytes + 1, 0  # what a node that holds itself will find
            self._extents[node] = self._extent(node)
        size, depth = self._extents[node]
        if size > self._max_bytes:
            raise YamlError(f"its aliases expand past the limit of {self._max_bytes >> 20} MB")
        if depth > MAX_DEPTH:
            raise YamlError(TOO_DEEP)
        return size, depth

    def _extent(self, node: yaml.Node) -> tuple[int, int]:
        if isinstance(node, yaml.ScalarNode):
            # JSON writes an emoji as two escapes, which PyYAML leaves apart.
            node.value = node.value.encode("utf-16", "surrogatepass").decode("utf-16")
            return 1 + len(node.value), 0
        children = node.value
        if isinstance(node, yaml.MappingNode):
            self._check_keys([key for key, _ in node.value])
            children = [child for pair in node.value for child in pair]
        extents = [self.measure(child) for child in children]
        return 1 + sum(size for size, _ in extents), 1 + max((depth for _, depth in extents), default=0)

    def _check_keys(self, keys: list[yaml.Node]) -> None:
        seen = set()
        for key in keys:
            if not isinstance(key, yaml.ScalarNode):
                raise YamlError("a key should be a plain name", key.start_mark)
            if key.value in seen:
                raise YamlError(f"the key {key.value!r} is given twice", key.start_mark)
            seen.add(key.value)
            if self._text_keys and key.tag != f"{_TAG}merge":
                key.tag = f"{_TAG}str"


def _lines(node: yaml.Node, keys: Keys) -> Iterator[tuple[Keys, int]]:
    is_map = isinstance(node, yaml.MappingNode)
    for index, item in enumerate(() if isinstance(node, yaml.ScalarNode) else node.value):
        head, child = item if is_map else (item, item)
        below = (*keys, head.value if is_map else index)
        yield below, head.start_mark.line + 1
        yield from _lines(child, below)
