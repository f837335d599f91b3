"""The `cipr-train` command."""

import re
from pathlib import Path
from typing import Any

import click

from ..core.errors import CiprError
from ..support.commands import (
    PATH,
    Command,
    flags_for,
    given_flags,
    json_option,
    option,
    print_result,
    version_option,
)
from ..support.imports import require_extra
from .recipe import Recipe, load_recipe

_OUT_OF_MEMORY = re.compile("out of memory|can't allocate memory")  # in torch's words, on CUDA and on a CPU


@click.command(cls=Command, params=flags_for(Recipe))
@click.argument("recipe_file", metavar="[RECIPE.yaml]", required=False, type=PATH)
@option(
    "--dry-run", "is_dry", is_flag=True, help="Show a rendered pair and the lengths, and load no weights."
)
@json_option
@version_option
def main(recipe_file: Path | None, is_dry: bool, as_json: bool, **flags: Any) -> None:
    """Train a model on pairs of interfaces. Settings may also be keys of a recipe, which flags override."""
    recipe = load_recipe(recipe_file, given_flags(flags))
    require_extra("train", "training")

    from transformers.utils import logging

    from .distributed import Distributed
    from .dry_run import dry_run
    from .loop import train

    logging.disable_progress_bar()
    try:
        result = dry_run(recipe) if is_dry else train(recipe)
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, RuntimeError) and not _OUT_OF_MEMORY.search(str(error)):
            raise
        raise CiprError(f"ran out of memory. {_memory_advice(recipe)}") from None
    distributed = Distributed()
    distributed.close()
    if distributed.is_main:
        print_result(result, as_json)


def _memory_advice(recipe: Recipe) -> str:
    tokens, length = "--micro-batch-tokens", "--max-length"
    if recipe.algorithm == "grpo":
        tokens, length = f"{tokens} or --sampling-tokens", f"{length} or --max-new-tokens"
    return (
        f"Lower {tokens}, or use --gradient-checkpointing: --resume allows those. Otherwise lower {length}, "
        "or use LoRA or FSDP. --batch-size makes no difference."
    )
