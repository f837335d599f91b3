"""The `cipr-train` command."""

from pathlib import Path
from typing import Any

import click

from ..core.errors import CiprError
from ..core.jsontext import dumps
from ..support.console import Command, printable
from ..support.flags import flags_for, given
from ..support.lazy import require_extra
from .recipe import Recipe, load_recipe


@click.command(
    cls=Command, params=list(flags_for(Recipe)), context_settings={"help_option_names": ["-h", "--help"]}
)
@click.argument("recipe_file", metavar="[RECIPE.yaml]", required=False, type=click.Path(path_type=Path))
@click.option("--dry-run", is_flag=True, help="Show a rendered pair and the lengths, and load no weights.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
@click.version_option(package_name="cipr-toolkit")
def main(recipe_file: Path | None, dry_run: bool, as_json: bool, **flags: Any) -> None:
    """Train a model on pairs of interfaces. Flags override the recipe's keys."""
    recipe = load_recipe(recipe_file, given(flags))
    require_extra("train", "training")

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
