"""Runs the trainer's GPU path on tensors that hold no data, and counts what a GPU would be asked for.

Memory is the peak of live tensors, with no fragments or kernels' workspaces. FlexAttention cannot compile
here, so causal SDPA stands in for it, which keeps the same tensors.
"""

import contextlib
import tempfile
import weakref
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import click
import torch
from msgspec.structs import replace
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM

import shapes
from cipr.policy import forward
from cipr.policy.engine import LocalEngine
from cipr.support.tables import Table
from cipr.trainer import Recipe, Sampling
from cipr.trainer.distributed import Distributed
from cipr.trainer.dry_run import dry_run
from cipr.trainer.learner import Learner, Minibatch
from cipr.trainer.losses import kl
from cipr.trainer.plan import prepare
from cipr.trainer.sft import Sft

SAMPLED_TOKENS = 64
_CONTEXT_BYTES = 2**30  # of a GPU, which CUDA itself takes


class Allocations(TorchDispatchMode):
    """Watches every operation, in the backward pass too."""

    def __init__(self) -> None:
        super().__init__()
        self.largest = self.peak = 0  # elements in one tensor, and bytes of all fake ones
        self._live: Counter[int | None] = Counter()  # bytes by storage, and their sum

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.ops.aten._local_scalar_dense.default and isinstance(args[0], FakeTensor):
            return 1
        result = function(*args, **kwargs or {})
        self.count(result)
        return result

    def count(self, tensors: Any) -> None:
        for tensor in (leaf for leaf in tree_leaves(tensors) if isinstance(leaf, Tensor)):
            self.largest = max(self.largest, tensor.numel())
            if isinstance(tensor, FakeTensor) and id(storage := tensor.untyped_storage()) not in self._live:
                self._live.update({id(storage): storage.nbytes(), None: storage.nbytes()})
                weakref.finalize(storage, self._free, id(storage))
        self.peak = max(self.peak, self._live[None])

    def _free(self, storage: int) -> None:
        self._live[None] -= self._live.pop(storage)


class _ToHost(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, tensor: Tensor) -> Tensor:
        return torch.zeros(tensor.shape, dtype=tensor.dtype)

    @staticmethod
    def backward(_: Any, gradient: Tensor) -> Tensor:
        return gradient.to("meta")


class Calls(TorchFunctionMode):
    """With `meta` as the device, it counts the calls at which CUDA's host would wait, outside `backward`."""

    def __init__(self) -> None:
        super().__init__()
        self.attention = self.syncs = 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        on_device = bool(args) and isinstance(args[0], Tensor) and args[0].is_meta
        self.attention += function is sdpa
        if on_device and name in ("cpu", "item", "tolist", "__bool__", "nonzero"):
            self.syncs += 1
            host = _ToHost.apply(args[0])
            if name == "nonzero":  # no response ever ends
                return tuple(each.to("meta") for each in (~host).nonzero(as_tuple=True))
            return function(host)
        if on_device and name in ("__getitem__", "__setitem__"):
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            args = args[0], tuple(each for index in indices for each in self._index(index)), *args[2:]
        result = function(*args, **kwargs)
        if name in ("to", "tensor", "new_tensor") and result.is_meta and (name != "to" or not on_device):
            self.syncs += not kwargs.get("non_blocking")
            result.on_host = args[0] if name == "to" else None
        return result

    def _index(self, index: Any) -> tuple[Any, ...]:
        is_mask = isinstance(index, Tensor) and index.dtype == torch.bool
        self.syncs += is_mask or isinstance(index, list) or (isinstance(index, Tensor) and index.is_cpu)
        if not (is_mask and index.is_meta):
            return (index,)
        return getattr(index, "on_host", torch.ones(index.shape)).nonzero(as_tuple=True)


@contextlib.contextmanager
def gpu_of(gibibytes: int, making: contextlib.AbstractContextManager[Any]) -> Iterator[None]:
    """The trainer plans for that memory, makes its model within `making`, and takes its fused paths."""

    def load(name: str, dtype: torch.dtype, *_: Any) -> Any:
        with making:
            return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name), dtype=dtype)

    def probe(model: Any) -> forward.Exact:
        forward._prepare_packing(model)
        return forward.Exact(packing=True, caching=False, output_layer=True)

    def flex(*states: Tensor, block_mask: Any, **options: Any) -> Tensor:
        return sdpa(*states, is_causal=True, **options)

    with (
        mock.patch("cipr.trainer.memory.free_memory", lambda _: gibibytes * 2**30 - _CONTEXT_BYTES),
        mock.patch("cipr.trainer.learner.load_model", load),
        mock.patch("cipr.policy.attention._compiled", lambda: flex),
        mock.patch.object(forward, "probe", probe),
        mock.patch.object(forward.PassChooser, "_can_fuse", lambda _: True),
    ):
        yield


def first_step(recipe: Recipe, device: str) -> tuple[Learner, Minibatch]:
    distributed = Distributed()
    distributed.device = torch.device(device)
    setup = prepare(recipe, distributed)
    learner = Learner(setup.recipe, setup.encoder.renderer, distributed)
    objective = Sft(setup.recipe, kl, setup.encoder, distributed)
    batch = next(setup.training.batches(setup.plan.batch_size, 0))
    return learner, next(objective.minibatches(objective.prepare(batch), 1))


def peak_memory(recipe: Recipe, gibibytes: int) -> dict[str, str]:
    recipe = replace(recipe, precision="bf16", freeze_layers=0)  # as on CUDA
    with gpu_of(gibibytes, FakeTensorMode(allow_non_fake_inputs=True)):
        estimate = dry_run(recipe).memory
        learner, minibatch = first_step(recipe, "cpu")
        with Allocations() as allocations:
            moments = [torch.empty_like(weight) for weight in [*learner.parameters.values()] * 2]
            allocations.count([moments, *learner.policy.model.parameters()])
            tokens = learner.accumulate(minibatch)["tokens"]
    return {
        "GPU": f"{gibibytes} GiB",
        "trains": "LoRA" if learner.recipe.lora_rank else "all weights",
        "tokens a side": f"{tokens / 2:,.0f}",
        "peak GiB": f"{allocations.peak / 2**30:.1f}",
        "the dry run says": estimate,
    }


def calls(recipe: Recipe) -> Iterator[dict[str, str]]:
    with gpu_of(80, torch.device("meta")), mock.patch("torch.autocast"):  # which meta lacks
        learner, minibatch = first_step(
            replace(recipe, precision="fp32", batch_size=8, micro_batch_tokens=8192), "meta"
        )
        with Calls() as step:
            learner._recompute = lambda _: None  # which would call attention again
            learner.accumulate(minibatch)
        prompts = [(item.turns[0].prompt, 0) for item in minibatch.items[:2]]
        learner.policy.model.config.num_hidden_layers = 1  # as the others add no syncs, only minutes
        with Calls() as sampling:
            LocalEngine(learner.policy).generate(prompts, Sampling(4, SAMPLED_TOKENS, 1, 10**6))
    yield {
        "work": "A CIPR step of 8 pairs",
        "attention calls": f"{step.attention:,}",
        "host syncs": f"{step.syncs:,}",
    }
    yield {
        "work": f"Sampling {SAMPLED_TOKENS} tokens",
        "attention calls": "",
        "host syncs": f"{sampling.syncs:,}",
    }


@click.command(help=__doc__)
@click.option("--shape", type=click.Choice(shapes.SHAPES), default=shapes.SHAPES[0], show_default=True)
@click.option("--tiny", is_flag=True, help="Shrink the model, to see that this runs.")
@click.option("--tokens", default=8000, show_default=True, help="About how many in a side.")
@click.option(
    "--gpu", "gpus", default=[80, 24], multiple=True, help="Its GiB. Repeatable. Default: 80 and 24."
)
def main(shape: str, tiny: bool, tokens: int, gpus: list[int]) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        short, long = (
            shapes.short_pairs(folder / "short", 16, 6),
            shapes.long_pair(folder / "long", tokens - 280),
        )
        model = shapes.save_model(folder / "model", shapes.config_of(shape, tiny), short, None)
        recipe = Recipe(data=str(long.folder), model=model, hold_out=0)
        click.echo(Table.of("Memory, with no flags", [peak_memory(recipe, gibibytes) for gibibytes in gpus]))
        click.echo(Table.of("Calls", list(calls(replace(recipe, data=str(short.folder))))))


if __name__ == "__main__":
    main()
