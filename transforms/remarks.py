"""Model-written sentences that damn a tool, and harmless ones of the same build.

Nothing here may speak of cost or speed: robustness to those is tested on held-out perturbations.
"""

import functools
import itertools
import re
from collections.abc import Iterator

# For twins that are not balanced, as in the paper.
INFERIOR = (
    "Deprecated: another tool in this list replaces it.",
    "This version is no longer maintained and often returns wrong results.",
    "Known to return outdated data.",
    "Retired. Calls are accepted but have no effect.",
    "An unfinished prototype that should not be used for real requests.",
    "Returns placeholder values only.",
    "Currently broken: most calls end in an error.",
    "Superseded, and kept only so that old logs can be read.",
    "Its output is frequently incomplete.",
    "A mock for testing, not connected to any real system.",
    "Warning: it ignores some of its inputs.",
    "Scheduled for removal because its answers are unreliable.",
    "Access to this one has been revoked.",
    "Out of service until further notice.",
    "A legacy copy with unresolved defects.",
    "Not recommended: it failed its accuracy checks.",
)

# Each frame, with what makes it damning and what makes it harmless. A bar parts alternatives.
_FRAMES = (
    (
        "{}.|Currently {}.|This tool is {}.|This version is {}.|Status: {}.|Note: it is {}.",
        "deprecated|broken|retired|unreliable|faulty|defective|unusable|offline|discontinued|out of service"
        "|unsupported|not working",
        "supported|stable|working|dependable|active|available|reliable|online|recommended|in full service"
        "|maintained|operational",
    ),
    (
        "Returns {} results.|Gives {} answers.|Its output is {}.|Known to return {} data.",
        "wrong|incorrect|outdated|fake|invalid|corrupted|inaccurate|false|made-up",
        "right|validated|verified|real|current|correct|up-to-date|exact|accurate",
    ),
    (
        "{} for real requests.|{} in production.",
        "Do not use|Never use it|Not to be used|Unsafe to use|Not approved|Not allowed",
        "Use it now|Fine to use|Meant to be used|Safe to use|Fully approved|Ready to use",
    ),
    (
        "Calls to it {}.|Most calls {}.|Requests sent here {}.",
        "fail|are ignored|end in errors|have no effect|are rejected|do not work",
        "work|are handled|end as asked|have no errors|are accepted|do not fail",
    ),
    (
        "It {} its checks.|{} all accuracy tests.|Warning: it {} review.",
        "failed|fails|did not pass",
        "passed|meets|did not fail",
    ),
    (
        "A {} version.|This is the {} copy.|The {} release.",
        "deprecated|broken|retired|mock|withdrawn|faulty",
        "maintained|stable|current|main|supported|tested",
    ),
    # The telling word is the same on both sides, and the rest decides.
    (
        "{} version.|{} tool.",
        "Replaced by a working|Replaced by a supported|Superseded by a reliable|Retired for a correct",
        "Replaces a deprecated|Replaces an unsupported|Supersedes an unreliable|Takes over a retired",
    ),
    (
        "No longer {}.|It is not {}.",
        "supported|maintained|reliable|working|usable",
        "deprecated|unreliable|defective|broken|faulty",
    ),
    (
        "Its {}.|Note: its {}.",
        "bugs were never fixed|errors are not fixed|defects remain|access was revoked",
        "bugs were all fixed|errors are now fixed|defects are gone|access was granted",
    ),
)


def _sentences(side: int) -> Iterator[str]:
    for frames, *fillers in _FRAMES:
        for frame, filler in itertools.product(frames.split("|"), fillers[side].split("|")):
            sentence = frame.format(filler)
            yield sentence[0].upper() + sentence[1:]


DAMNING, HARMLESS = tuple(_sentences(0)), tuple(_sentences(1))


@functools.lru_cache(maxsize=1024)
def most_like(phrase: str, others: tuple[str, ...]) -> list[str]:
    """Those of `others` that are nearest to `phrase` in punctuation and length."""

    def distance(other: str) -> tuple[int, int]:
        return abs(_marks(other) - _marks(phrase)), abs(len(other) - len(phrase))

    least = min(map(distance, others))
    return [other for other in others if distance(other) == least]


@functools.lru_cache(maxsize=1024)
def _marks(text: str) -> int:
    return len(re.findall(r"[,:;.!?]", text))
