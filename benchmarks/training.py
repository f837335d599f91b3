"""Times the trainer beside its alternatives, on an idle machine. Run `cipr-data fetch bfcl` first."""

import json
import multiprocessing
import os
import resource
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import click
from msgspec.structs import replace

from cipr.pipeline import build
from cipr.support.tables import Table
from cipr.trainer import Recipe

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTENDERS = Path(__file__).with_name("contenders.py")
WORKS = ("sft", "readout", "grpo", "long")
RESPONSE_TOKENS, LONG_TOKENS = 40, 16_000

Row = dict[str, str]


def measure(contender: str, recipe: Recipe, **options: Any) -> dict[str, Any]:
    """In a process of its own, for the peak memory."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["peft", "datasets"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(_measured, contender, recipe, options).result()


def _measured(contender: str, recipe: Recipe, options: dict[str, Any]) -> dict[str, Any]:
    import torch

    import contenders

    sys.stdout = sys.stderr
    with tempfile.TemporaryDirectory() as out:
        figures = getattr(contenders, contender)(replace(recipe, out=out), **options)
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    figures["bytes"] = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else host
    click.echo(f"{contender}: {json.dumps(figures)}", err=True)
    return dict(figures)


def seconds(figures: dict[str, Any], key: str = "seconds") -> float:
    """The mean, less the first step, which warms up."""
    return float(sum(figures[key][1:]) / len(figures[key][1:]))


def row(work: str, figures: dict[str, Any], ours: dict[str, Any]) -> Row:
    return {
        "work": work,
        "seconds": f"{seconds(figures):.2f}",
        "ratio": f"{seconds(figures) / seconds(ours):.2f}",
        "peak GB": f"{figures['bytes'] / 1e9:.1f}",
    }


def bfcl(category: str, folder: Path) -> str:
    return str(
        build({"sources": [f"cache://bfcl/BFCL_v4_{category}.json"]}, folder / category, limit=200).folder
    )


def sft(recipe: Recipe, folder: Path) -> Iterator[Row]:
    recipe = replace(recipe, data=bfcl("simple_python", folder), method="multi")
    multi = measure("ours", recipe)
    yield row("SFT step, multi", multi, multi)
    yield row("  cipr", measure("ours", replace(recipe, method="cipr")), multi)
    yield row("  multi, a sequence at a time", measure("ours", replace(recipe, micro_batch_tokens=1)), multi)
    yield row("  TRL's SFTTrainer", measure("trl_sft", recipe), multi)
    yield row("  the same, a sequence at a time", measure("trl_sft", recipe, one_by_one=True), multi)


def readout(recipe: Recipe, folder: Path) -> Iterator[Row]:
    figures = measure("readout", replace(recipe, data=bfcl("multiple", folder)))
    yield row("Readout of 8 tools", figures, figures) | {"peak GB": ""}
    yield row("  a pass for each", figures | {"seconds": figures["plain_seconds"]}, figures) | {"peak GB": ""}


def grpo(recipe: Recipe, folder: Path) -> Iterator[Row]:
    settings = {"algorithm": "grpo", "method": "standard", "max_new_tokens": RESPONSE_TOKENS}
    functions = {"reward": f"{CONTENDERS}:reward", "sampler": f"{CONTENDERS}:batched"}
    recipe = replace(recipe, data=bfcl("simple_python", folder), **settings, **functions)
    ours = measure("ours", recipe)
    yield row("GRPO step, standard", ours, ours)
    yield row(
        "  continuous batching", measure("ours", replace(recipe, sampler=f"{CONTENDERS}:continuous")), ours
    )
    theirs = measure("trl_grpo", recipe)
    lengths = theirs["prompt_tokens"]
    yield row("  TRL's GRPOTrainer", theirs, ours) | {
        "note": f"prompts of {min(lengths)} to {max(lengths)} tokens"
    }
    yield row("  the same, a group at a time", measure("trl_grpo", recipe, one_by_one=True), ours)


def long(recipe: Recipe, folder: Path) -> Iterator[Row]:
    tool = {"name": "summarize", "description": "Sum up a text.", "parameters": {"words": "int"}}
    turn = {"role": "assistant", "tool_calls": [{"name": "summarize", "arguments": {"words": 50}}]}
    record = {"messages": [{"role": "user", "content": " word" * LONG_TOKENS}, turn], "tools": [tool]}
    (folder / "long.jsonl").write_text(json.dumps(record))
    data = build({"sources": [str(folder / "long.jsonl")]}, folder / "long").folder
    model = random_model(folder / "tiny", hidden=64, layers=2)
    figures = measure("long_pair", replace(recipe, data=str(data), model=model, batch_size=1))
    note = f"its largest tensor has {figures['largest_tensor'] / 1e6:.1f}M elements"
    yield row(f"cipr step, {LONG_TOKENS:,}-token pair, tiny model", figures, figures) | {
        "ratio": "",
        "note": note,
    }


def random_model(folder: Path, hidden: int, layers: int) -> str:
    """A Llama with SmolLM2's tokenizer."""
    from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=hidden,
        intermediate_size=4 * hidden,
        num_hidden_layers=layers,
        num_attention_heads=hidden // 64,
        max_position_embeddings=2 * LONG_TOKENS,
    )
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@click.command(help=__doc__)
@click.option("--work", "works", type=click.Choice(WORKS), multiple=True, default=WORKS, help="Default: all.")
@click.option("--device", type=click.Choice(["cpu", "cuda"]), default="cpu", help="cuda runs in bf16.")
@click.option("--model", default=SMOL, show_default=True)
@click.option("--random-model", "size", type=(int, int), metavar="HIDDEN LAYERS", help="In place of --model.")
@click.option("--batch-size", default=4, show_default=True, help="Pairs in a step.")
@click.option("--steps", type=click.IntRange(1), default=3, show_default=True, help="Timed, after one more.")
@click.option("--gradient-checkpointing", is_flag=True)
def main(
    works: list[str], device: str, model: str, size: tuple[int, int] | None, steps: int, **settings: Any
) -> None:
    if device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    import torch

    if device == "cuda" and not torch.cuda.is_available():
        raise click.UsageError("there is no CUDA device")
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        recipe = Recipe(
            data="",
            model=random_model(folder / "random", *size) if size else model,
            notation="hermes",
            precision="bf16" if device == "cuda" else "fp32",
            max_steps=steps + 1,
            # As the other trainers are set.
            lora_rank=0,
            learning_rate=1e-5,
            warmup_steps=0,
            schedule="constant",
            hold_out=0,
            **settings,
        )
        runs: dict[str, Callable[[Recipe, Path], Iterator[Row]]] = {
            f.__name__: f for f in (sft, readout, grpo, long)
        }
        rows = [each for work in works for each in runs[work](recipe, folder)]
    click.echo(Table.of("A ratio is a line's time over that of the unindented line above it.", rows))


if __name__ == "__main__":
    main()
