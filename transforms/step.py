"""The step interface, and running a chain of steps."""

import functools
import itertools
import operator
import random
import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, TypeVar

from msgspec import Struct

from ..core.errors import CiprError, explain
from ..core.jsontext import dumps
from ..core.linking import check_calls, check_same_actions
from ..core.records import Sample, Tool
from ..core.schema import NameClash
from .donors import DonorIndex

if TYPE_CHECKING:
    from faker import Faker

_OURS = f"{__package__}."
_ORDERS = {
    n: [operator.itemgetter(*order) for order in itertools.permutations(range(n))] for n in range(2, 7)
}

T = TypeVar("T")


class Context(Struct, frozen=True, dict=True):
    """What a step may draw on. One serves many samples, and indexes its donors once."""

    rng: random.Random  # the only source of chance that keeps builds reproducible
    donors: Sequence[Tool] = ()  # tools from elsewhere in the data

    @functools.cached_property
    def index(self) -> DonorIndex:
        return DonorIndex(self.donors)

    @functools.cached_property
    def faker(self) -> "Faker":
        """For made-up values. Seed it from `rng` before each use."""
        from faker import Faker

        return Faker("en_US")


class Step(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A change to a sample. A subclass's annotated fields are its options in a manifest."""

    @classmethod
    def step_name(cls) -> str:
        return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", cls.__name__).lower()

    def apply(self, sample: Sample, context: Context) -> Sample | None:
        """A changed copy of `sample`, or None where this step cannot apply."""
        raise CiprError(f"{type(self).__name__} must define apply(self, sample, context)")


def perturb(
    sample: Sample, steps: Iterable[Step], context: Context, *, aligned: bool = True
) -> tuple[Sample, list[str]]:
    """The sample after every step, and the names of the steps that could not apply.

    Unless `aligned` is off, each step must keep the sample's tools, calls and reference turns.
    """
    if not isinstance(steps, Iterable):
        raise CiprError("steps should be a list, as in [Relabel()]")
    steps = list(steps)
    if strays := [each for each in steps if not isinstance(each, Step)]:
        raise CiprError(f"{strays[0]!r} is not a Step object, such as Relabel()")
    skipped, checked = [], sample
    try:
        for step in steps:
            is_ours = type(step).__module__.startswith(_OURS)
            try:
                changed = step.apply(sample, context) if is_ours else _apply_watched(step, sample, context)
            except NameClash:
                changed = None
            if changed is None:
                skipped.append(step.step_name())
                continue
            sample = changed
            if not is_ours:  # checked at once, so that an error names the step at fault
                _check(checked, sample, aligned)
                checked = sample
        if sample is not checked:
            _check(checked, sample, aligned)
        return sample, skipped
    except Exception as error:
        raise CiprError(f"step {step.step_name()}: {explain(error)}") from error


def _check(before: Sample, after: Sample, aligned: bool) -> None:
    check_calls(after)
    if aligned:
        check_same_actions(before, after)


def _apply_watched(step: Step, sample: Sample, context: Context) -> Sample | None:
    def shared_dicts() -> str:
        return dumps([[tool.parameters for tool in sample.tools], sample.messages, sample.answers])

    before = shared_dicts()
    changed = step.apply(sample, context)
    if not isinstance(changed, Sample | None):
        raise CiprError(f"returned {type(changed).__name__}, not a Sample or None")
    if shared_dicts() != before:
        raise CiprError("changed a dict in place, and so the canonical side too: change a copy")
    return changed


def one_of(options: Sequence[T], rng: random.Random) -> T:
    """This and `shuffled` cost a small part of what `rng.choice` and `rng.shuffle` do."""
    return options[int(rng.random() * len(options))]


def shuffled(items: Sequence[T], rng: random.Random) -> Sequence[T]:
    if (count := len(items)) < 2:
        return items
    if count < 7:
        orders = _ORDERS[count]
        return orders[int(rng.random() * len(orders))](items)  # type: ignore[no-any-return]
    draw = rng.random
    return sorted(items, key=lambda _: draw())
