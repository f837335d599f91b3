"""The processes of a run: one, or several that each hold the model or a shard of it.

Every method is collective, so all processes must call it. How many passes a process makes depends on its
data, so gradients are summed once for each update, and not by hooks in the backward pass.
"""

import contextlib
import datetime
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

import torch
import torch.distributed as dist
from accelerate import PartialState
from accelerate.utils import parse_flag_from_env
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

T = TypeVar("T")


class Processes:
    def __init__(self) -> None:
        on_cpus = parse_flag_from_env("ACCELERATE_USE_CPU") or not torch.accelerator.is_available()
        # Some wait long for others that are still sampling, or saving.
        options = {"timeout": datetime.timedelta(hours=2)} if int(os.environ.get("WORLD_SIZE", 1)) > 1 else {}
        state = PartialState(cpu=on_cpus, **options)
        self.rank: int = state.process_index
        self.count: int = state.num_processes
        self.device: torch.device = torch.device("cpu") if on_cpus else state.device
        self.is_main = self.rank == 0
        self.are_sharded = self.count > 1 and parse_flag_from_env("ACCELERATE_USE_FSDP")

    def share(self, items: Sequence[T]) -> Sequence[T]:
        """This process's part. It may be empty."""
        return items[self.rank :: self.count]

    def gather(self, value: T) -> list[T]:
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value)
        return values

    def wait(self) -> None:
        self.gather(None)

    def close(self) -> None:
        """Before exiting, or a thread that is still finishing an exchange may abort the process."""
        if self.count > 1:
            dist.barrier()
            dist.destroy_process_group()

    def total(self, amounts: Mapping[str, float]) -> dict[str, float]:
        totals = Counter[str]()
        for each in self.gather(dict(amounts)):
            totals.update(each)
        return dict(totals)

    def distribute(self, model: PreTrainedModel, bf16: bool) -> None:
        """With FSDP, shard each layer and then the rest. All processes have loaded the same weights."""
        if self.are_sharded:
            mesh = init_device_mesh(self.device.type, (self.count,))
            precision = MixedPrecisionPolicy(torch.bfloat16 if bf16 else None, reduce_dtype=torch.float32)
            layers = [m for m in model.modules() if type(m).__name__ in (model._no_split_modules or ())]
            for module in (*reversed(layers), model):
                fully_shard(module, mesh=mesh, mp_policy=precision, reshard_after_forward=True)
        model.to(self.device)

    def in_step(self, passes: Sequence[T]) -> Sequence[T | None]:
        """Shards are exchanged in every pass, so a process with fewer passes gets a None for each."""
        most = max(self.gather(len(passes))) if self.are_sharded else len(passes)
        return [*passes, *[None] * (most - len(passes))]

    def any_in_step(self, holds: bool) -> bool:
        """For a choice that all must make alike, if they exchange shards."""
        return any(self.gather(holds)) if self.are_sharded else holds

    def backward(self, loss: Tensor) -> None:
        (loss * self.count if self.are_sharded else loss).backward()  # FSDP takes the mean

    def sum_gradients(self, parameters: Sequence[Tensor]) -> None:
        if self.count > 1 and not self.are_sharded:
            for parameter in parameters:
                parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            for pending in [dist.all_reduce(parameter.grad, async_op=True) for parameter in parameters]:
                pending.wait()

    @contextlib.contextmanager
    def inference(self, model: PreTrainedModel) -> Iterator[None]:
        """No gradients, and whole weights: each process may make as many passes as it needs."""
        modules = [module for module in model.modules() if isinstance(module, FSDPModule)]
        with torch.no_grad():
            if modules:
                for module in modules:
                    module.set_reshard_after_forward(False, recurse=False)
                idle_pass(model)  # gathers every shard
            yield
        for module in modules:
            module.set_reshard_after_forward(True, recurse=False)
            module.reshard()


def idle_pass(model: PreTrainedModel) -> Tensor:
    """A loss of zero that passes through every layer."""
    logits: Tensor = model(
        input_ids=torch.zeros(1, 2, dtype=torch.long, device=model.device), use_cache=False
    ).logits
    return logits.sum() * 0


def local(tensor: Tensor) -> Tensor:
    """This process's shard, or all of a tensor that is not sharded. It shares the tensor's memory."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def whole(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
