"""The formats of tool-calling data that a build can read."""

from .anthropic import Anthropic
from .base import Format, SourceFile
from .bfcl import Bfcl
from .built import Built
from .hermes import Hermes
from .logs import Logs
from .openai import OpenAI
from .responses import Responses
from .rotbench import RotBench
from .sharegpt import ShareGPT
from .tau2 import Tau2
from .toolrl import ToolRL
from .xlam import Xlam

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

__all__ = ["FORMATS", "Format", "SourceFile"]
