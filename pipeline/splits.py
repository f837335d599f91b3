"""Which split a sample goes to. It never depends on the seed, or on the other samples."""

import hashlib
import re
from dataclasses import dataclass, field
from pathlib import PurePath

from msgspec import Struct

from ..core.errors import CiprError
from ..core.jsontext import dumps
from ..core.records import Sample
from .readers.fields import look_up

_USUAL = {"train": "train(ing)?", "validation": "val(id(ation)?)?|dev", "test": "test(ing)?|eval(uation)?"}


class SplitBy(Struct, frozen=True, forbid_unknown_fields=True):
    field: str


def is_split_name(name: str) -> bool:
    return name != "all" and bool(re.fullmatch(r"\w+", name, re.ASCII))  # the rules of `datasets`


def split_named_in(path: PurePath) -> str | None:
    """The one split that is a word of a file's name, or else is the whole name of its folder."""
    for words in (re.findall("[a-z]+", path.name.lower()), [path.parent.name.lower()]):
        named = [split for split, pattern in _USUAL.items() if any(re.fullmatch(pattern, w) for w in words)]
        if named:
            return named[0] if len(named) == 1 else None
    return None


@dataclass(frozen=True)
class Splits:
    by: str | SplitBy
    names: tuple[str, ...] = ()
    shares: dict[str, float] = field(default_factory=dict)

    def assign(self, sample: Sample, fixed: str | None = None) -> tuple[str, Sample]:
        """`fixed` is its source's own split. Raises `CiprError` if the sample can go to none."""
        if fixed and not (self.by == "tool" and fixed == self._ranked[0] and sample.tools):
            return fixed, sample
        if isinstance(self.by, SplitBy):
            return self._by_field(sample, self.by.field), sample
        if self.by == "tool" and (sample.tools or sample.undeclared_names()):
            split, sample = self._by_tool(sample)
            if fixed and split != fixed:
                raise CiprError(f"its source puts it in {fixed!r}, but it is about a held-out tool")
            return split, sample
        if len(self.names) == 1:
            return self.names[0], sample
        request = next((m for m in sample.messages if m.role == "user"), sample.messages[0]).content
        return self._hashed(" ".join(request.casefold().split())), sample

    def is_held_out(self, tool: str) -> bool:
        """Whether training must never see this tool."""
        return self.by == "tool" and self._hashed(tool) != self._ranked[0]

    def may_lend(self, tool: str, split: str) -> bool:
        """With a split by tool, another split's tool would stand out as familiar, or leak."""
        return self.by != "tool" or split not in self.names or self._hashed(tool) == split

    @property
    def _ranked(self) -> list[str]:
        return sorted(self.names, key=lambda name: name != "train")

    def _by_field(self, sample: Sample, path: str) -> str:
        value = look_up(sample.meta, path)
        if value is None:
            raise CiprError(f"it has no field {path!r} to split by")
        if value in self.names:
            return str(value)
        if not self.shares:
            raise CiprError(f"its field {path!r} names none of the splits {', '.join(self.names)}")
        return self._hashed(value if isinstance(value, str) else dumps(value))

    def _by_tool(self, sample: Sample) -> tuple[str, Sample]:
        """With the most held-out tool that it calls. With no call, it goes with the first tool on offer."""
        called = {call.name for call in sample.calls()} | {tool.name for tool in sample.called_tools()}
        split = max(map(self._hashed, called or [sample.tools[0].name]), key=self._ranked.index)
        seen = tuple(tool for tool in sample.tools if not self.is_held_out(tool.name))
        if split != self._ranked[0] or len(seen) == len(sample.tools):
            return split, sample
        return split, sample.replace(tools=seen).noting("held-out tools taken off the list, for training")

    def _hashed(self, text: str) -> str:
        point = int.from_bytes(hashlib.sha256(text.encode()).digest()[:8]) / 2**64
        for name in self.shares:
            point -= self.shares[name]
            if point < 0:
                break
        return name
