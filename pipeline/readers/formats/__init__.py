"""The formats of tool-calling data that a build can read, and telling which one a record is in."""

from ....core.jsontext import Json
from .base import Format, SourceFile
from .benchmarks import Bfcl, RotBench, ToolRL
from .chat import Built, Hermes, OpenAI, ShareGPT, Xlam
from .logs import Anthropic, Logs, Responses, Tau2

__all__ = ["FORMATS", "Format", "SourceFile", "detect", "why_unsupported"]

# In the order in which they are tried: the most particular first.
FORMATS: dict[str, Format] = {
    "cipr": Built(),
    "bfcl": Bfcl(),
    "toolrl": ToolRL(),
    "rotbench": RotBench(),
    "tau2": Tau2(),
    "logs": Logs(),
    "xlam": Xlam(),
    "responses": Responses(),
    "hermes": Hermes(),
    "sharegpt": ShareGPT(),
    "anthropic": Anthropic(),
    "openai": OpenAI(),
}


def detect(record: Json) -> str | None:
    """Each record is asked, since one log may mix providers."""
    return next((name for name, format in FORMATS.items() if format.recognises(record)), None)


def why_unsupported(record: Json) -> str | None:
    """What a record is, if it is tool-calling data that holds no whole conversation."""
    if "involved_classes" in record:
        return "BFCL's multi-turn items hold neither tools nor results: use its single-turn categories"
    if "ground_truth" in record and len(record) == 2:
        return "these are BFCL's answers: name the file of questions, in the folder above"
    if "user_scenario" in record:
        return (
            "tau2's tasks hold instructions for a simulated user, and no conversation: use its recorded runs"
        )
    if "[BEGIN OF TASK INSTRUCTION]" in str(record.get("instruction")):
        return "these are Hammer's rendered prompts: use the xLAM records that they were made from"
    if any(
        isinstance(text, str) and "USER:" in text for text in map(record.get, ("example", "chat", "text"))
    ):
        return "these are transcripts in one piece of text: write them as turns, or name a reader of your own"
    if record.keys() >= {"role", "content"}:
        return 'its records are single messages: write each conversation as {"messages": [...]}'
    return None
