"""Whether a reply is right, and if not, how it failed."""

from .failures import FAILURES, Failure, Grade
from .turns import accepted_calls, expectation, grade, grade_picks, misdirected

__all__ = [
    "FAILURES",
    "Failure",
    "Grade",
    "accepted_calls",
    "expectation",
    "grade",
    "grade_picks",
    "misdirected",
]
