"""Putting a reply's calls together from the pieces of a stream."""

from collections.abc import Collection

from ..core.errors import CiprError
from ..core.jsontext import Json, as_text, expect, loads


class Calls:
    """Servers may give all calls one index or id, or none, and may repeat a call's name in every piece.

    So the pieces' own text decides where a call ends, unless an index or an id does.
    """

    def __init__(self, offered: Collection[str]) -> None:
        self.listed: list[Json] = []
        self._offered = offered
        self._by_index: dict[object, Json] = {}  # the latest of each
        self._by_id: dict[tuple[object, str], Json] = {}
        self._named_again: dict[object, Json] = {}  # by index: a repeat, unless further arguments follow

    def add(self, piece: Json, is_whole: bool) -> None:
        index = None if piece.get("index") is None else expect(piece["index"], int, "a call's index")
        function = expect(piece.get("function") or {}, dict, "a call's function")
        name = expect(function.get("name") or "", str, "a call's name")
        arguments = "" if function.get("arguments") is None else as_text(function["arguments"])
        call = self._by_id.get((index, str(piece.get("id")))) or self._by_index.get(index)
        if is_whole or not call or (name and self._is_another(call, name, piece.get("id"))):
            call = self._begun("")
        elif arguments.lstrip().startswith("{") and _is_complete(call["function"]["arguments"]):
            if name or self._named_again.get(index) is call:
                call = self._begun(call["function"]["name"])
        elif name and not arguments.strip() and call["function"]["arguments"]:
            self._named_again[index] = call
        self._by_index[index] = self._by_index[None] = call
        if piece.get("id"):
            self._by_id[index, str(piece["id"])] = call

        own = call["function"]
        own["name"] += "" if name == own["name"] else name
        own["arguments"] += arguments
        for fields, kept in ((function, own), (piece, call)):
            kept |= {k: v for k, v in fields.items() if v and k not in kept and k != "index"}

    def distinct(self) -> list[Json]:
        """Only the first call that bears an id keeps it, or their results could not be told apart."""
        first = {str(call.get("id")): call for call in reversed(self.listed)}
        return [
            call if first[str(call.get("id"))] is call else {k: v for k, v in call.items() if k != "id"}
            for call in self.listed
        ]

    def _begun(self, name: str) -> Json:
        self.listed.append({"function": {"name": name, "arguments": ""}})
        return self.listed[-1]

    def _is_another(self, call: Json, name: str, given_id: object) -> bool:
        """Whether a piece with this name begins a call. It may also hold the rest of a name."""
        if given_id and call.get("id") not in (None, given_id):
            return True
        so_far = call["function"]["name"]
        if so_far in ("", name) or any(each.startswith(so_far + name) for each in self._offered):
            return False
        return bool(call["function"]["arguments"]) or name in self._offered


def _is_complete(arguments: str) -> bool:
    try:
        return arguments.rstrip().endswith("}") and isinstance(loads(arguments), dict)
    except CiprError:
        return False
