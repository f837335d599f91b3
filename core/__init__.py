"""Samples, pairs and notations. Nothing here reads or writes a file."""

from .chat import read_sample
from .errors import CiprError
from .notations import NOTATIONS, Notation
from .pairs import Pair
from .records import Call, Message, Sample, Tool
from .renaming import rename

__all__ = [
    "NOTATIONS",
    "Call",
    "CiprError",
    "Message",
    "Notation",
    "Pair",
    "Sample",
    "Tool",
    "read_sample",
    "rename",
]
