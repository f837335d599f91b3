"""Command-line flags made from the fields of a struct of settings."""

from collections.abc import Iterator, Mapping
from typing import Any

import click
from msgspec import Meta, Struct, inspect


def about(text: str) -> Meta:
    """A field's line in `--help`."""
    return Meta(description=text)


def flags_for(settings: type[Struct]) -> Iterator[click.Option]:
    """A flag for each field. None has a default of its own, or it would override a file's value."""
    struct = inspect.type_info(settings)
    assert isinstance(struct, inspect.StructType)
    for field in struct.fields:
        assert isinstance(field.type, inspect.Metadata) and field.type.extra_json_schema
        kind, text = field.type.type, field.type.extra_json_schema["description"]
        is_repeated = isinstance(kind, inspect.VarTupleType)
        kind = kind.item_type if isinstance(kind, inspect.VarTupleType) else kind
        kind = kind.types[0] if isinstance(kind, inspect.UnionType) else kind
        flag = f"--{field.name.replace('_', '-')}"
        if isinstance(kind, inspect.BoolType):
            yield click.Option([f"{flag}/--no-{flag[2:]}"], default=None, help=text)
            continue
        if not field.required and field.default not in (None, ()):
            text += f"  [default: {field.default}]"
        numbers = {inspect.IntType: int, inspect.FloatType: float}
        value = (
            click.Choice(kind.values)
            if isinstance(kind, inspect.LiteralType)
            else numbers.get(type(kind), str)
        )
        yield click.Option([flag], type=value, multiple=is_repeated, help=text)


def given(flags: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in flags.items() if value not in (None, ())}
