"""The `cipr-train` command."""

import re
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

    from transformers.utils import logging

    from .loop import train
    from .preview import preview
    from .processes import Processes

    logging.disable_progress_bar()
    try:
        result = preview(recipe) if dry_run else train(recipe)
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, RuntimeError) and not re.search(
            "out of memory|can't allocate memory", str(error)
        ):
            raise
        raise CiprError(f"ran out of memory. {_memory_advice(recipe)}") from None
    processes = Processes()
    processes.close()
    if processes.is_main:
        click.echo(dumps(result) if as_json else printable(str(result)))


def _memory_advice(recipe: Recipe) -> str:
    is_grpo = recipe.algorithm == "grpo"
    return (
        f"Lower --micro-batch-tokens{' or --sampling-tokens' * is_grpo}, or use --gradient-checkpointing: "
        f"--resume allows those. Otherwise lower --max-length{' or --max-new-tokens' * is_grpo}, "
        "or use --lora-rank or FSDP. --batch-size makes no difference."
    )
