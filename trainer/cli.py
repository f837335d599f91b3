"""The `cipr-train` command."""

import importlib.util
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
from msgspec import inspect

from ..core.errors import CiprError
from ..core.jsontext import dumps
from ..support.console import Command, printable
from .recipe import Recipe, load_recipe


def _recipe_options() -> Iterator[click.Option]:
    """A flag for each field of `Recipe`. None has a default of its own, or it would override the file."""
    struct = inspect.type_info(Recipe)
    assert isinstance(struct, inspect.StructType)
    for field in struct.fields:
        assert isinstance(field.type, inspect.Metadata) and field.type.extra_json_schema
        kind, text = field.type.type, field.type.extra_json_schema["description"]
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
        yield click.Option([flag], type=value, multiple=isinstance(kind, inspect.VarTupleType), help=text)


@click.command(
    cls=Command, params=list(_recipe_options()), context_settings={"help_option_names": ["-h", "--help"]}
)
@click.argument("recipe_file", metavar="[RECIPE.yaml]", required=False, type=click.Path(path_type=Path))
@click.option("--dry-run", is_flag=True, help="Show a rendered pair and the lengths, and load no weights.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
@click.version_option(package_name="cipr-toolkit")
def main(recipe_file: Path | None, dry_run: bool, as_json: bool, **flags: Any) -> None:
    """Train a model on pairs of interfaces. Flags override the recipe's keys."""
    recipe = load_recipe(recipe_file, {key: value for key, value in flags.items() if value not in (None, ())})
    if not all(map(importlib.util.find_spec, ("torch", "transformers", "accelerate"))):
        raise CiprError("training needs more packages. Run: pip install 'cipr-toolkit[train]'")

    import torch
    from transformers.utils import logging

    from .loop import train
    from .preview import preview

    logging.disable_progress_bar()
    try:
        result = preview(recipe) if dry_run else train(recipe)
    except torch.OutOfMemoryError:
        raise CiprError(
            "the device ran out of memory: try a lower --max-length, or a smaller model"
        ) from None
    click.echo(dumps(result) if as_json else printable(str(result)))
