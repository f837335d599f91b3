"""Three exact ways to run a model over a tree of tokens, and the choice among them.

Each returns the logits at the `wanted` nodes, which are in ascending order.
"""

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel

from .packing import ROOT, TREE_ATTENTION, Packing, PrefixTree

Pass = Callable[[PreTrainedModel, PrefixTree, Sequence[int]], Tensor]

_SHORT_BRANCH = 64  # smaller subtrees run side by side, repeating what they share
_BATCH_TOKENS = 16384
_NO_MASK = torch.ones(1, 1, 1, 1, dtype=torch.bool)  # given one of four dimensions, a model builds none


def packed_pass(model: PreTrainedModel, tree: PrefixTree, wanted: Sequence[int]) -> Tensor:
    """One row, in which each token attends only to its ancestors."""
    packing = Packing(tree, model.device)
    tokens, depths, nodes = torch.tensor([tree.tokens, tree.depths, range(len(tree))])[:, None, packing.nodes]
    keep = torch.isin(nodes, torch.tensor(wanted))
    inputs = {"input_ids": tokens, "position_ids": depths, "attention_mask": _NO_MASK}
    inputs = {name: tensor.to(model.device) for name, tensor in inputs.items()}
    return _logits(model, keep.to(model.device), **inputs, packing=packing, use_cache=False)[
        nodes[keep].argsort()
    ]


def rows_pass(model: PreTrainedModel, tree: PrefixTree, wanted: Sequence[int]) -> Tensor:
    """A plain row for each leaf. It works for any causal model, and repeats the prompt."""
    rows = _Rows(model, tree, wanted)
    rows.run_all(tree.paths(tree.children(ROOT)), None)
    return rows.gathered()


def row_losses(
    model: PreTrainedModel, tree: PrefixTree, wanted: Sequence[int], gradient: Tensor, tokens: int
) -> list[Callable[[], Tensor]]:
    """Passes of about `tokens` each, which together carry back a `gradient` at the wanted logits."""
    rows, place = _Rows(model, tree, wanted), {node: index for index, node in enumerate(wanted)}
    paths, size = tree.paths(tree.children(ROOT)), max(1, tokens // (max(tree.depths) + 1))

    def loss(batch: list[list[int]]) -> Tensor:
        nodes, logits = rows.run(batch, None)
        return (logits.float() * gradient[[place[node] for node in nodes]]).sum()

    return [functools.partial(loss, paths[start : start + size]) for start in range(0, len(paths), size)]


def cached_pass(
    model: PreTrainedModel, tree: PrefixTree, wanted: Sequence[int], short: int = _SHORT_BRANCH
) -> Tensor:
    """Each branch continues from a copy of its parent's cached state, through which gradients flow."""
    rows, sizes = _Rows(model, tree, wanted), tree.sizes()
    pending = [(start, _BranchingCache(config=model.config)) for start in tree.children(ROOT)]
    while pending:
        start, cache = pending.pop()
        chain = tree.chain(start)
        rows.keep([chain], cache)
        below = tree.children(chain[-1])
        rows.run_all(tree.paths(child for child in below if sizes[child] <= short), cache)
        pending += [(child, cache.branch(1)) for child in below if sizes[child] > short]
    return rows.gathered()


class PassChooser:
    """Picks the cheapest pass that is exact for this model and tree."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.in_one_call = False  # whether, with gradients, the model must be called exactly once
        self._layers = [module for module in model.modules() if hasattr(module, "gradient_checkpointing")]
        config = self._config = model.config.get_text_config()
        # Linear attention would run the branches together without a word, and packing knows no windows.
        kinds = set(getattr(config, "layer_types", None) or ())
        windows = (
            getattr(config, key, None) for key in ("sliding_window", "attention_chunk_size", "window_size")
        )
        can_pack = kinds <= {"full_attention", "sliding_attention"} and _use_tree_attention(model)
        self._deepest_packed = min(filter(None, windows), default=math.inf) if can_pack else 0
        self._widest_packed = getattr(config, "floor_scale", math.inf)  # past it, Llama 4 goes by the row
        self._can_cache = self._deepest_packed < math.inf and agrees_with_rows(
            model, functools.partial(cached_pass, short=3)
        )

    def __call__(self, tree: PrefixTree) -> Pass:
        depth = max(tree.depths) + 1
        if depth == len(tree):
            return rows_pass  # a single row
        fits = depth <= self._deepest_packed and len(tree) < self._widest_packed
        if fits and self._config._attn_implementation == TREE_ATTENTION:  # its owner may have set another
            return packed_pass
        return cached_pass if self._may_cache and tree.has_forks() else rows_pass

    def repeats_past(self, tree: PrefixTree, tokens: int) -> bool:
        """Whether the tree would run as rows that repeat its prompts, and come to more than `tokens`."""
        is_rows = tree.has_forks() and self(tree) is rows_pass
        return is_rows and len(tree.paths(tree.children(ROOT))) * (max(tree.depths) + 1) > tokens

    def __str__(self) -> str:
        fallback = "branches from a cached prompt" if self._may_cache else "a row for each branch"
        if self._deepest_packed == math.inf:
            return "one packed pass"
        return (
            f"one packed pass up to {self._deepest_packed:,} tokens, then {fallback}"
            if self._deepest_packed
            else fallback
        )

    @property
    def _may_cache(self) -> bool:
        drops_cache = any(layer.training and layer.gradient_checkpointing for layer in self._layers)
        return self._can_cache and not (torch.is_grad_enabled() and (drops_cache or self.in_one_call))


def _use_tree_attention(model: PreTrainedModel) -> bool:
    """In place of SDPA, if packing is exact with it. It stays, for layers that the backward pass reruns."""
    if model.config._attn_implementation not in ("sdpa", TREE_ATTENTION):
        return False

    @torch.no_grad()
    def plain_logits(attention: str) -> Tensor:
        model.set_attn_implementation(attention)
        tokens = torch.arange(10, 22, device=model.device)[None]
        with _without_dropout(model):
            logits: Tensor = model(input_ids=tokens, logits_to_keep=5, use_cache=False).logits
        return logits.float()

    # Gemma 4 goes by the attention's name, and would get its owner's own passes wrong.
    before, after = plain_logits("sdpa"), plain_logits(TREE_ATTENTION)
    is_exact = bool((after - before).norm() <= 1e-3 * before.norm()) and agrees_with_rows(model, packed_pass)
    if not is_exact:
        model.set_attn_implementation("sdpa")
    return is_exact


def agrees_with_rows(model: PreTrainedModel, candidate: Pass) -> bool:
    """Whether a pass gives the logits and a gradient of plain rows, on a small tree of every shape."""
    tree = PrefixTree()
    for branch in (
        [20],
        [21, 22, 23],
        [24, 25, 26],
        [24, 27, 28],
        [29, 30, 31, 32, 33],
        [29, 30, 31, 34, 35],
    ):
        tree.add([*range(10, 18), *branch])
    tree.start_another()
    tree.add(range(10, 15))
    wanted = range(len(tree))
    weight = next((p for p in model.parameters() if p.requires_grad and p.ndim == 1), None)
    # Rounding to bf16 moves single values far, but their norm by under 3%. A leak moves it by 20% and more.
    tolerance = 1e-3 if model.dtype in (torch.float32, torch.float64) else 0.08

    def outputs(run: Pass) -> list[Tensor]:
        logits = run(model, tree, wanted).float()
        gradient = torch.autograd.grad(logits.square().mean(), weight) if weight is not None else ()
        return [logits.detach(), *(part.float() for part in gradient)]

    try:
        with _without_dropout(model), torch.enable_grad():
            pairs = zip(outputs(candidate), outputs(rows_pass), strict=True)
        return all((got - true).norm() <= tolerance * true.norm() for got, true in pairs)
    except Exception:  # each model refuses a mask or a cache in its own way
        return False


@contextlib.contextmanager
def _without_dropout(model: PreTrainedModel) -> Iterator[None]:
    was_training = model.training
    try:
        model.eval()
        yield
    finally:
        model.train(was_training)


def idle_pass(model: PreTrainedModel) -> Tensor:
    """A loss of zero that passes through every layer, to keep in step with other processes."""
    tokens = torch.zeros(1, 2, dtype=torch.long, device=model.device)
    logits: Tensor = model(input_ids=tokens, use_cache=False).logits
    return logits.sum() * 0


def _logits(model: PreTrainedModel, keep: Tensor, **inputs: Any) -> Tensor:
    logits: Tensor = model(**inputs, logits_to_keep=keep).logits
    return logits if logits.ndim == 2 else logits[keep]


class _Rows:
    """Runs paths of a tree as rows, and keeps each wanted node's logits once."""

    def __init__(self, model: PreTrainedModel, tree: PrefixTree, wanted: Sequence[int]) -> None:
        self._model, self._tree = model, tree
        self._missing = set(wanted)
        self._nodes: list[int] = []
        self._logits: list[Tensor] = []

    def run_all(self, paths: list[list[int]], cache: "_BranchingCache | None") -> None:
        longest = max((self._tree.depths[path[-1]] + 1 for path in paths), default=1)
        # With gradients every batch would be kept anyway.
        size = max(1, len(paths) if torch.is_grad_enabled() else _BATCH_TOKENS // longest)
        for batch in (paths[start : start + size] for start in range(0, len(paths), size)):
            self.keep(batch, None if cache is None else cache.branch(len(batch)))

    def keep(self, paths: list[list[int]], cache: "_BranchingCache | None") -> None:
        nodes, logits = self.run(paths, cache)
        self._nodes += nodes
        self._logits.append(logits)

    def run(self, paths: list[list[int]], cache: "_BranchingCache | None") -> tuple[list[int], Tensor]:
        """The paths start at one depth. Padding goes on the right, where a causal model needs no mask."""
        nodes: list[int] = []
        tokens = torch.zeros(len(paths), max(map(len, paths)), dtype=torch.long)
        keep = torch.zeros_like(tokens, dtype=torch.bool)
        for row, path in enumerate(paths):
            tokens[row, : len(path)] = torch.tensor([self._tree.tokens[node] for node in path])
            columns = [column for column, node in enumerate(path) if node in self._missing]
            keep[row, columns] = True
            nodes += [path[column] for column in columns]
            self._missing.difference_update(path)
        positions = self._tree.depths[paths[0][0]] + torch.arange(tokens.shape[1]).expand_as(tokens)
        tokens, keep, positions = (tensor.to(self._model.device) for tensor in (tokens, keep, positions))
        state = {"use_cache": False} if cache is None else {"use_cache": True, "cache": cache}
        return nodes, _logits(self._model, keep, input_ids=tokens, position_ids=positions, **state)

    def gathered(self) -> Tensor:
        return torch.cat(self._logits)[torch.tensor(self._nodes).argsort()]


class _BranchingCache(DynamicCache):
    def branch(self, rows: int) -> "_BranchingCache":
        """A copy for `rows` continuations. `deepcopy` would refuse tensors that carry gradients."""
        branch = copy.copy(self)
        branch.layers = [copy.copy(layer) for layer in self.layers]
        for layer in branch.layers:
            for name, value in vars(layer).items():
                if isinstance(value, dict | list):
                    setattr(layer, name, copy.copy(value))
                elif isinstance(value, Tensor) and value.ndim == 0:  # a counter, raised in place
                    setattr(layer, name, value.clone())
        branch.reorder_cache(torch.LongTensor([0] * rows))
        return branch

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        """Linear attention overwrites its state in place, but the backward pass needs the old one."""
        state = super().get_recurrent_state(layer_idx, state_idx)
        return None if state is None else state.clone()
