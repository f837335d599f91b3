"""The formats of tool-calling data that a build can read."""

from .base import Format
from .bfcl import Bfcl
from .openai import OpenAI
from .rotbench import RotBench
from .toolrl import ToolRL

# In the order in which they are tried: the most particular first.
FORMATS: dict[str, type[Format]] = {"bfcl": Bfcl, "toolrl": ToolRL, "rotbench": RotBench, "openai": OpenAI}

__all__ = ["FORMATS", "Format"]
