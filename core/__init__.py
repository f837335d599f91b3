"""Samples, pairs, notations and grading. Nothing here reads or writes a file."""

from .errors import CiprError
from .grading import Grade, grade
from .notations import NOTATIONS, Notation
from .pairs import Pair
from .protocols.chat_completions import read_sample
from .records import Answers, Call, Message, Sample, Tool
from .renaming import rename

__all__ = [
    "NOTATIONS",
    "Answers",
    "Call",
    "CiprError",
    "Grade",
    "Message",
    "Notation",
    "Pair",
    "Sample",
    "Tool",
    "grade",
    "read_sample",
    "rename",
]
