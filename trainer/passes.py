"""Three exact ways to run a model over a tree of tokens, and the choice among them.

Each returns the logits at the `wanted` nodes, which are in ascending order.
"""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel

from .tree import ROOT, TokenTree

Pass = Callable[[PreTrainedModel, TokenTree, Sequence[int]], Tensor]

_MASKED_NODES = 4096  # past this a dense mask costs more than it saves
_SHORT_BRANCH = 64  # smaller subtrees run side by side, repeating what they share
_BATCH_TOKENS = 16384


def masked_pass(model: PreTrainedModel, tree: TokenTree, wanted: Sequence[int]) -> Tensor:
    """One pass, in which each token attends only to its ancestors."""
    hidden = ~tree.ancestry(model.device)
    # Additive, because eager attention misreads a boolean mask.
    mask = torch.zeros_like(hidden, dtype=model.dtype).masked_fill(hidden, -torch.inf)
    tokens, depths = torch.tensor([[tree.tokens], [tree.depths]], device=model.device)
    keep = torch.zeros_like(tokens, dtype=torch.bool)
    keep[0, wanted] = True
    return _logits(
        model, keep, input_ids=tokens, position_ids=depths, attention_mask=mask[None, None], use_cache=False
    )


def rows_pass(model: PreTrainedModel, tree: TokenTree, wanted: Sequence[int]) -> Tensor:
    """A plain row for each leaf. It works for any causal model, and repeats the prompt."""
    rows = _Rows(model, tree, wanted)
    rows.run_all(tree.paths(tree.children(ROOT)), None)
    return rows.gathered()


def cached_pass(
    model: PreTrainedModel, tree: TokenTree, wanted: Sequence[int], short: int = _SHORT_BRANCH
) -> Tensor:
    """Each branch continues from a copy of its parent's cached state, through which gradients flow."""
    rows, sizes = _Rows(model, tree, wanted), tree.sizes()
    pending = [(start, _BranchingCache(config=model.config)) for start in tree.children(ROOT)]
    while pending:
        start, cache = pending.pop()
        chain = tree.chain(start)
        rows.run([chain], cache)
        below = tree.children(chain[-1])
        rows.run_all(tree.paths(child for child in below if sizes[child] <= short), cache)
        pending += [(child, cache.branch(1)) for child in below if sizes[child] > short]
    return rows.gathered()


class PassChooser:
    """Picks the cheapest pass that is exact for this model and tree."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        config = model.config.get_text_config()
        # Linear attention ignores a mask without a word, and a mask knows nothing of windows.
        kinds = set(getattr(config, "layer_types", None) or ())
        windows = (
            getattr(config, key, None) for key in ("sliding_window", "attention_chunk_size", "window_size")
        )
        can_mask = kinds <= {"full_attention", "sliding_attention"} and agrees_with_rows(model, masked_pass)
        self._most_masked = min([_MASKED_NODES, *filter(None, windows)]) if can_mask else 0
        can_cache = agrees_with_rows(model, functools.partial(cached_pass, short=3))
        self._fallback: Pass = cached_pass if can_cache else rows_pass

    def __call__(self, tree: TokenTree) -> Pass:
        if max(tree.depths) + 1 == len(tree):
            return rows_pass  # a single row
        if len(tree) <= self._most_masked:
            return masked_pass
        drops_cache = self._model.training and self._model.is_activation_checkpointing
        return rows_pass if drops_cache else self._fallback

    def __str__(self) -> str:
        fallback = (
            "branches from a cached prompt" if self._fallback is cached_pass else "a row for each branch"
        )
        return (
            f"one pass up to {self._most_masked:,} tokens, then {fallback}" if self._most_masked else fallback
        )


def agrees_with_rows(model: PreTrainedModel, candidate: Pass) -> bool:
    """Whether a pass gives the logits and a gradient of plain rows, on a small tree of every shape."""
    tree = TokenTree()
    for branch in (
        [20],
        [21, 22, 23],
        [24, 25, 26],
        [24, 27, 28],
        [29, 30, 31, 32, 33],
        [29, 30, 31, 34, 35],
    ):
        tree.add([*range(10, 18), *branch])
    wanted = range(len(tree))
    weight = next((p for p in model.parameters() if p.requires_grad and p.ndim == 1), None)
    tolerance = 5e-3 if model.dtype in (torch.float32, torch.float64) else 0.25

    def outputs(run: Pass) -> list[Tensor]:
        logits = run(model, tree, wanted).float()
        gradient = torch.autograd.grad(logits.square().mean(), weight) if weight is not None else ()
        return [logits.detach(), *gradient]

    was_training = model.training
    try:
        model.eval()
        with torch.enable_grad():
            pairs = zip(outputs(candidate), outputs(rows_pass), strict=True)
        return all((got - true).abs().max() <= tolerance * true.square().mean().sqrt() for got, true in pairs)
    except Exception:  # each model refuses a mask or a cache in its own way
        return False
    finally:
        model.train(was_training)


def _logits(model: PreTrainedModel, keep: Tensor, **inputs: Any) -> Tensor:
    logits: Tensor = model(**inputs, logits_to_keep=keep).logits
    return logits if logits.ndim == 2 else logits[keep]


class _Rows:
    """Runs paths of a tree as rows, and keeps each wanted node's logits once."""

    def __init__(self, model: PreTrainedModel, tree: TokenTree, wanted: Sequence[int]) -> None:
        self._model, self._tree = model, tree
        self._missing = set(wanted)
        self._nodes: list[int] = []
        self._logits: list[Tensor] = []

    def run_all(self, paths: list[list[int]], cache: "_BranchingCache | None") -> None:
        longest = max((self._tree.depths[path[-1]] + 1 for path in paths), default=1)
        size = max(1, _BATCH_TOKENS // longest)
        for batch in (paths[start : start + size] for start in range(0, len(paths), size)):
            self.run(batch, None if cache is None else cache.branch(len(batch)))

    def run(self, paths: list[list[int]], cache: "_BranchingCache | None") -> None:
        """The paths start at one depth. Padding goes on the right, where a causal model needs no mask."""
        tokens = torch.zeros(len(paths), max(map(len, paths)), dtype=torch.long)
        keep = torch.zeros_like(tokens, dtype=torch.bool)
        for row, path in enumerate(paths):
            tokens[row, : len(path)] = torch.tensor([self._tree.tokens[node] for node in path])
            columns = [column for column, node in enumerate(path) if node in self._missing]
            keep[row, columns] = True
            self._nodes += [path[column] for column in columns]
            self._missing.difference_update(path)
        positions = self._tree.depths[paths[0][0]] + torch.arange(tokens.shape[1]).expand_as(tokens)
        tokens, keep, positions = (tensor.to(self._model.device) for tensor in (tokens, keep, positions))
        state = {"use_cache": False} if cache is None else {"use_cache": True, "cache": cache}
        self._logits.append(_logits(self._model, keep, input_ids=tokens, position_ids=positions, **state))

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
