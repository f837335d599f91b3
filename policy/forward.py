"""Three exact ways to run a model over a tree of tokens, and the choice among them.

Each returns the logits at the `wanted` nodes, which are in ascending order.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache, DynamicLayer, PreTrainedModel

from .attention import TREE_ATTENTION, can_fuse, without_cudnn
from .logits import before_output_layer, output_layer
from .packing import FLEX_BLOCK, ROOT, SHORT_BRANCH, Packing, PrefixTree, to_device
from .recurrent import BranchingCache, follow_branches

Pass = Callable[[PreTrainedModel, PrefixTree, Sequence[int]], Tensor]

_BATCH_TOKENS = 16384
_PACKABLE = {"full_attention", "sliding_attention", "linear_attention"}


def packed_pass(
    model: PreTrainedModel,
    tree: PrefixTree,
    wanted: Sequence[int],
    fused: bool = False,
    cache: DynamicCache | None = None,
) -> Tensor:
    """One row, in which each token attends only to its ancestors. A `cache` gets the nodes' keys in order."""
    device, packing = model.device, Packing(tree, model.device, fused)
    tokens, depths = to_device(torch.tensor([tree.tokens, tree.depths])[:, None, packing.nodes], device)
    places, order = torch.tensor([packing.places[node] for node in wanted]).sort()
    no_mask = tokens.new_ones(1, 1, 1, 1, dtype=torch.bool)  # given four dimensions, a model builds none
    inputs = {"input_ids": tokens, "position_ids": depths, "attention_mask": no_mask, "packing": packing}
    keep = to_device(places, device)
    (logits,) = model(**inputs, **_state(cache), logits_to_keep=keep).logits
    for layer in cache.layers if cache is not None else ():
        by_node = to_device(packing.places, device)
        vars(layer).update({name: getattr(layer, name)[:, :, by_node] for name in ("keys", "values")})
    kept: Tensor = logits if len(logits) == len(keep) else logits[keep]
    return kept.index_select(0, to_device(order.argsort(), device))


fused_pass = functools.partial(packed_pass, fused=True)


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
        return (logits.float() * gradient[to_device([place[node] for node in nodes], model.device)]).sum()

    return [functools.partial(loss, paths[start : start + size]) for start in range(0, len(paths), size)]


def cached_pass(
    model: PreTrainedModel, tree: PrefixTree, wanted: Sequence[int], short: int = SHORT_BRANCH
) -> Tensor:
    """Each branch continues from a copy of its parent's cached state, through which gradients flow."""
    rows = _Rows(model, tree, wanted)
    caches: list[BranchingCache | None] = [BranchingCache(config=model.config)]
    for level, paths in tree.runs(short):
        caches[level + 1 :] = [rows.run_all(paths, caches[level])]
    return rows.gathered()


class Exact(NamedTuple):
    """Which of the fast ways give what the plain one gives, for a model."""

    packing: bool
    caching: bool
    output_layer: bool  # apart from the model, so that it can take a few rows at a time


def probe(model: PreTrainedModel) -> Exact:
    kinds = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
    packing = kinds <= _PACKABLE and _packs_exactly(model)
    is_needed = not packing or _window(model) < math.inf
    caching = is_needed and agrees_with_rows(model, functools.partial(cached_pass, short=3))
    return Exact(packing, caching, _has_plain_output_layer(model))


class PassChooser:
    """Picks the cheapest pass that is exact for this model and tree."""

    def __init__(self, model: PreTrainedModel, bf16: bool = False, exact: Exact | None = None) -> None:
        """`exact` is what `probe` found on another copy, for a model that has no weights yet."""
        self.in_one_call = False  # whether, with gradients, the model must be called exactly once
        self.exact, self._model, self._bf16 = exact or probe(model), model, bf16
        if exact and exact.packing:
            _prepare_packing(model)
        self._layers = [module for module in model.modules() if hasattr(module, "gradient_checkpointing")]
        config = self._config = model.config.get_text_config()
        self._deepest_packed = _window(model) if self.exact.packing else 0  # packing knows no windows
        self._widest_packed = getattr(config, "floor_scale", math.inf)  # past it, Llama 4 goes by the row

    def __call__(self, tree: PrefixTree) -> Pass:
        depth = max(tree.depths) + 1
        if depth == len(tree):
            return rows_pass  # a single row
        fits = depth <= self._deepest_packed and len(tree) < self._widest_packed
        if fits and self._config._attn_implementation == TREE_ATTENTION:  # its owner may have set another
            return fused_pass if len(tree) > FLEX_BLOCK and self._can_fuse() else packed_pass
        return cached_pass if self._may_cache and tree.has_forks() else rows_pass

    def _can_fuse(self) -> bool:
        config, heads = self._config, self._config.num_attention_heads
        key_heads = getattr(config, "num_key_value_heads", None) or heads
        size = getattr(config, "head_dim", None) or config.hidden_size // heads
        is_bf16 = self._bf16 or self._model.dtype == torch.bfloat16
        return is_bf16 and can_fuse(self._model.device, heads, key_heads, size)

    def prefill(self, tree: PrefixTree, wanted: Sequence[int]) -> tuple[Tensor, Any] | None:
        """The logits, and a cache with every node's keys and values, if the model caches nothing else."""
        run, cache = self(tree), DynamicCache(config=self._model.config)
        if run not in (packed_pass, fused_pass) or {type(layer) for layer in cache.layers} != {DynamicLayer}:
            return None
        return packed_pass(self._model, tree, wanted, run is fused_pass, cache), cache

    def repeats_past(self, tree: PrefixTree, tokens: int) -> bool:
        """Whether the tree would run as rows that repeat its prompts, and come to more than `tokens`."""
        is_rows = tree.has_forks() and self(tree) is rows_pass
        return is_rows and len(tree.paths(tree.children(ROOT))) * (max(tree.depths) + 1) > tokens

    def __str__(self) -> str:
        fallback = "branches from a cached prompt" if self._may_cache else "a row for each branch"
        if self._deepest_packed == math.inf:
            return "one packed pass"
        return (
            f"one packed pass up to {self._deepest_packed:,.0f} tokens, then {fallback}"
            if self._deepest_packed
            else fallback
        )

    @property
    def _may_cache(self) -> bool:
        drops_cache = any(layer.training and layer.gradient_checkpointing for layer in self._layers)
        return self.exact.caching and not (torch.is_grad_enabled() and (drops_cache or self.in_one_call))


def _window(model: PreTrainedModel) -> float:
    config = model.config.get_text_config()
    windows = (
        getattr(config, key, None) for key in ("sliding_window", "attention_chunk_size", "window_size")
    )
    return float(min(filter(None, windows), default=math.inf))


def _prepare_packing(model: PreTrainedModel) -> None:
    """It stays so, for layers that the backward pass reruns."""
    model.set_attn_implementation(TREE_ATTENTION)
    follow_branches(model)


@torch.no_grad()
def _plain_logits(model: PreTrainedModel) -> Tensor:
    """By one kernel under either attention's name: in bf16, two would differ by more than is allowed."""
    tokens = torch.arange(10, 22, device=model.device)[None]
    with _without_dropout(model), without_cudnn(model.device):
        logits: Tensor = model(input_ids=tokens, logits_to_keep=5, use_cache=False).logits
    return logits


def _is_close(got: Tensor, true: Tensor, tolerance: float = 1e-3) -> bool:
    return bool((got.float() - true.float()).norm() <= tolerance * true.float().norm())


def _packs_exactly(model: PreTrainedModel) -> bool:
    """If so, the model is left prepared for it."""
    if model.config._attn_implementation not in ("sdpa", TREE_ATTENTION):
        return False
    model.set_attn_implementation("sdpa")
    before = _plain_logits(model)
    _prepare_packing(model)
    # Gemma 4 goes by the attention's name, and would get its owner's own passes wrong.
    is_exact = _is_close(_plain_logits(model), before) and agrees_with_rows(model, packed_pass)
    if not is_exact:
        model.set_attn_implementation("sdpa")
    return is_exact


@torch.no_grad()
def _has_plain_output_layer(model: PreTrainedModel) -> bool:
    try:
        with before_output_layer(model):
            states = _plain_logits(model)
        return _is_close(output_layer(model, states), _plain_logits(model))
    except Exception:  # a model may read the layer's weight and never call it
        return False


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
    # A GPU's convolutions and Triton kernels round float32 to TF32.
    is_wide = model.dtype in (torch.float32, torch.float64)
    tolerance = (0.02 if model.device.type == "cuda" else 1e-3) if is_wide else 0.08

    def outputs(run: Pass) -> list[Tensor]:
        logits = run(model, tree, wanted).float()
        gradient = torch.autograd.grad(logits.square().mean(), weight) if weight is not None else ()
        return [logits.detach(), *(part.float() for part in gradient)]

    try:
        with _without_dropout(model), torch.enable_grad():
            pairs = zip(outputs(candidate), outputs(rows_pass), strict=True)
        return all(_is_close(got, true, tolerance) for got, true in pairs)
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


def _state(cache: DynamicCache | None) -> dict[str, Any]:
    return {"use_cache": False} if cache is None else {"use_cache": True, "cache": cache}


class _Rows:
    """Runs paths of a tree as rows, and keeps each wanted node's logits once."""

    def __init__(self, model: PreTrainedModel, tree: PrefixTree, wanted: Sequence[int]) -> None:
        self._model, self._tree = model, tree
        self._missing = set(wanted)
        self._nodes: list[int] = []
        self._logits: list[Tensor] = []

    def run_all(self, paths: list[list[int]], cache: BranchingCache | None) -> BranchingCache | None:
        """Each goes on from a copy of the cache. The last copy is returned."""
        longest = max(self._tree.depths[path[-1]] + 1 for path in paths)
        # With gradients every batch would be kept anyway.
        size = max(1, len(paths) if torch.is_grad_enabled() else _BATCH_TOKENS // longest)
        for batch in (paths[start : start + size] for start in range(0, len(paths), size)):
            copy = None if cache is None else cache.branch(len(batch), self._model.device)
            nodes, logits = self.run(batch, copy)
            self._nodes += nodes
            self._logits.append(logits)
        return copy

    def run(self, paths: list[list[int]], cache: BranchingCache | None) -> tuple[list[int], Tensor]:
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
        tokens, keep, positions = (to_device(each, self._model.device) for each in (tokens, keep, positions))
        logits = self._model(
            input_ids=tokens, position_ids=positions, logits_to_keep=keep, **_state(cache)
        ).logits
        return nodes, logits if logits.ndim == 2 else logits[keep]

    def gathered(self) -> Tensor:
        order = to_device(torch.tensor(self._nodes).argsort(), self._model.device)
        return torch.cat(self._logits).index_select(0, order)
