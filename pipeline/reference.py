"""What a manifest may say, taken from the code: the list of steps, and a JSON Schema for editors."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from ..core.jsontext import Json, dumps
from ..transforms import STEPS, Canonicalize
from .manifest import Source, Written, WrittenPerturbation
from .readers.formats import FORMATS
from .suites import SUITES

_OWN_CLASS = {"type": "string", "pattern": "^.+:[^:]+$", "description": "file.py:Class, or module:Class"}
_TEXTS = {"type": "array", "items": {"type": "string"}}


def step_reference() -> list[Json]:
    return [
        {"name": name, "does": _summary(step), "options": _options(step)["properties"]}
        for name, step in STEPS.items()
    ]


def step_lines() -> Iterator[str]:
    for step in step_reference():
        yield f"{step['name']}\n    {step['does']}"
        for name, option in step["options"].items():
            default = dumps(option["default"]) if "default" in option else ""
            shown = f", default {default if len(default) < 60 else 'built in'}" if default else ", required"
            yield f"    {name}: {_kind(option)}{shown}"


def manifest_schema() -> Json:
    canonicalize = {"anyOf": [{"type": "boolean"}, _options(Canonicalize)]}
    steps = {"type": "array", "items": {"$ref": "#/$defs/step"}}
    source = _options(
        Source, format={"anyOf": [{"const": "auto"}, _plugin({n: type(f) for n, f in FORMATS.items()})]}
    )
    perturbation = _options(WrittenPerturbation, steps=steps, canonicalize=canonicalize)
    suite = {"enum": list(SUITES)}
    root = _options(
        Written,
        sources={"type": "array", "minItems": 1, "items": {"anyOf": [{"type": "string"}, source]}},
        splits={
            "anyOf": [
                {"type": "object", "additionalProperties": {"type": "number"}},
                _TEXTS,
                {"type": "null"},
            ]
        },
        prepare=steps,
        canonicalize=canonicalize,
        perturbations={"type": "object", "additionalProperties": {"anyOf": [steps, perturbation]}},
        suite={
            "anyOf": [suite, {"type": "array", "items": suite}, {"type": "object", "propertyNames": suite}]
        },
    )
    head = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "cipr manifest"}
    return head | root | {"required": ["sources"], "$defs": {"step": _plugin(STEPS)}}


def _plugin(ours: Mapping[str, type]) -> Json:
    """A name, or a map from one name to its options."""
    options = {name: _options(kind) for name, kind in ours.items()}
    names = [
        {"const": name, "description": _summary(ours[name])}
        for name in ours
        if not options[name].get("required")
    ]
    mapped = {
        "type": "object",
        "minProperties": 1,
        "maxProperties": 1,
        "properties": {name: schema | {"type": ["object", "null"]} for name, schema in options.items()},
        "patternProperties": {_OWN_CLASS["pattern"]: {"type": ["object", "null"]}},
        "additionalProperties": False,
    }
    return {"anyOf": [*names, _OWN_CLASS, mapped]}


def _options(struct: type, **overrides: Json) -> Json:
    (top,), parts = msgspec.json.schema_components([struct], ref_template="{name}")

    def inlined(node: Any) -> Any:
        if isinstance(node, dict) and "$ref" in node:
            return inlined({key: value for key, value in parts[node["$ref"]].items() if key != "title"})
        if isinstance(node, dict):
            return {key: inlined(value) for key, value in node.items()}
        return list(map(inlined, node)) if isinstance(node, list | tuple) else node

    schema: Json = inlined(top)
    properties = schema["properties"]
    described = {key: own | {"description": properties[key]["description"]} for key, own in overrides.items()}
    return schema | {"properties": properties | described}


def _summary(kind: type) -> str:
    return " ".join(inspect.cleandoc(vars(kind).get("__doc__") or "").partition("\n\n")[0].split())


def _kind(option: Json) -> str:
    if "anyOf" in option:
        return " or ".join(map(_kind, option["anyOf"]))
    if "enum" in option:
        return " | ".join(map(str, option["enum"]))
    if option.get("type") == "array":
        return f"list of {_kind(option.get('items', {}))}"
    bounds = (
        f"{word} {option[key]}" for word, key in (("from", "minimum"), ("to", "maximum")) if key in option
    )
    return " ".join([str(option.get("type", "any")), *bounds])
