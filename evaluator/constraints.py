"""What an application's request says of the calls that it takes: `tool_choice` and `parallel_tool_calls`.

`check` keeps it in each sample's `meta`, which also marks the sample as one to send under its very names.
"""

from collections.abc import Callable
from typing import Any, Self

import msgspec
from msgspec import Struct, structs

from ..core.jsontext import Json, peek
from ..core.protocols.items import filled
from ..core.records import Sample

CONSTRAINTS = "cipr_constraints"  # in `meta`


class Constraints(Struct, frozen=True, omit_defaults=True):
    must_call: bool = False
    among: tuple[str, ...] = ()  # the only tools that it may call, in real names
    one_call: bool = False

    @classmethod
    def logged(cls, request: Json) -> Self:
        """From the fields of Chat Completions, Responses or Messages."""
        choice: Any = request.get("tool_choice")
        choice = choice if isinstance(choice, dict) else {"type": choice}
        allowed = choice.get("allowed_tools") if isinstance(choice.get("allowed_tools"), dict) else choice
        is_named = choice.get("type") in ("function", "tool")
        named = (
            each.get("function", each) for each in ([choice] if is_named else peek(allowed.get("tools")))
        )
        return cls(
            is_named or choice.get("type") in ("required", "any") or allowed.get("mode") == "required",
            tuple(str(each["name"]) for each in named if isinstance(each, dict) and "name" in each),
            request.get("parallel_tool_calls") is False or choice.get("disable_parallel_tool_use") is True,
        )

    @classmethod
    def of(cls, sample: Sample) -> Self:
        return msgspec.convert(sample.meta.get(CONSTRAINTS, {}), cls)

    def as_meta(self) -> Json:
        return {CONSTRAINTS: msgspec.to_builtins(self)}

    def renamed(self, new_name: Callable[[str], str]) -> Self:
        return structs.replace(self, among=tuple(map(new_name, self.among)))

    def at(self, sample: Sample, turn: int) -> Self:
        """A conversation has those of its last request. They hold for each turn that keeps to them."""
        calls, tools = sample.messages[sample.reference_index(turn)].calls, sample.targets()
        called = {tools[call.target].origin.name if call.target in tools else None for call in calls}
        fits = (calls or not self.must_call) and (not self.among or called <= set(self.among))
        kept = self if fits else type(self)()
        return structs.replace(kept, one_call=self.one_call and len(calls) < 2)

    def fields(self, sent: dict[str | None, str]) -> Json:
        """Those of Chat Completions. `sent` has the name under which each real one is sent."""
        named = [
            {"type": "function", "function": {"name": sent[name]}} for name in self.among if name in sent
        ]
        choice: object = "required" if self.must_call else None
        if self.must_call and len(named) == 1:
            choice = named[0]
        elif named:
            choice = {"type": "allowed_tools", "allowed_tools": {"mode": choice or "auto", "tools": named}}
        return filled(tool_choice=choice, parallel_tool_calls=False if self.one_call else None)
