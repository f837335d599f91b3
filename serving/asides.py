"""`refusal` and `reasoning_details`: texts beside a turn's own, which may name tools too."""

from ..core.jsontext import Json
from .parts import Reword

ASIDES = ("refusal", "reasoning_details")

_TEXT_KEYS = {"reasoning.text": "text", "reasoning.summary": "summary"}  # by a detail's type


def asides_in(message: Json) -> Json:
    """Those in a shape that we know. Any other is an unknown field."""
    refusal, details = map(message.get, ASIDES)
    found: Json = {}
    if refusal and isinstance(refusal, str):
        found["refusal"] = refusal
    if details and isinstance(details, list) and all(isinstance(detail, dict) for detail in details):
        found["reasoning_details"] = details
    return found


def extend(asides: Json, delta: Json) -> None:
    """Add those of a stream's next chunk, joining the pieces of each text."""
    if "refusal" in delta:
        asides["refusal"] = asides.get("refusal", "") + delta["refusal"]
    for piece in delta.get("reasoning_details", ()):
        details = asides.setdefault("reasoning_details", [])
        if details and (key := _open_text(details[-1])) and _continues(piece, details[-1], key):
            text = details[-1][key] + (piece.get(key) or "")
            details[-1] |= {name: value for name, value in piece.items() if value} | {key: text}
        else:
            details.append(dict(piece))


def reworded(asides: Json, as_content: Reword, as_reasoning: Reword) -> Json:
    def detail(given: Json) -> Json:
        return given | {key: as_reasoning(given[key])} if (key := _open_text(given)) else given

    return {
        name: as_content(value) if name == "refusal" else list(map(detail, value))
        for name, value in asides.items()
    }


def _open_text(detail: Json) -> str | None:
    """The key of its text, unless it has none or is signed: a provider checks that when it comes back."""
    key = _TEXT_KEYS.get(str(detail.get("type")))
    return key if key and isinstance(detail.get(key), str) and not detail.get("signature") else None


def _continues(piece: Json, detail: Json, key: str) -> bool:
    is_same = all(piece.get(name) == detail.get(name) for name in ("type", "index"))
    return is_same and isinstance(piece.get(key) or "", str)
