"""Model-written text for twins: sentences that damn a tool or are harmless, and made-up arguments.

Nothing here may speak of cost or speed: robustness to those is tested on held-out perturbations.
"""

import functools
import itertools
import random
import re
from collections.abc import Iterator

from .step import one_of
from .words import split_words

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

    distances = list(map(distance, others))
    least = min(distances)
    return [other for other, own in zip(others, distances, strict=True) if own == least]


@functools.lru_cache(maxsize=1024)
def _marks(text: str) -> int:
    return len(re.findall(r"[,:;.!?]", text))


# Arguments on far-off subjects, for data whose own tools have too few to lend.
_TRIES = 200
_THINGS = split_words(
    "ox elk oar urn yak fig kiln loom harp moth reef barn mule tuba raft fern anvil canoe cello llama otter "
    "quilt tulip wagon igloo falcon cactus saddle violin statue walrus kettle turtle barrel puppet beehive "
    "glacier lantern chimney hammock orchard trumpet penguin volcano windmill aquarium fountain tapestry "
    "bracelet mushroom tortoise telescope scarecrow sculpture accordion submarine greenhouse lighthouse "
    "chandelier typewriter wheelbarrow grandstand caterpillar"
)
_MEASURES = split_words("age mass girth depth width height weight length volume warmth lifespan thickness")
_TRAITS = {
    "string": split_words(
        "hue tint odor maker shape motto colour origin texture pattern condition appearance"
    ),
    "integer": _MEASURES,
    "number": _MEASURES,
    "boolean": split_words("wet old rare sold clean heavy rented washed insured painted borrowed inspected"),
}
_NOUN_PHRASES = (
    "{thing} {trait}",
    "the {thing} {trait}",
    "the {thing}'s {trait}",
    "{trait} of the {thing}",
    "the {trait} of the {thing}",
)
_QUESTIONS = ("{trait} {thing}", "is the {thing} {trait}", "whether the {thing} is {trait}")
_LISTS = (
    "{trait} per {thing}",
    "{trait} of each {thing}",
    "the {trait} of each {thing}",
    "a list with the {trait} of each {thing}",
)
# An ending takes at most one of each.
_ENDINGS = (
    " now| today| on show| on loan| in stock| on display| in question| to be moved| being studied"
    "| that was chosen| that is to be shown| kept in the east wing",
    ", if seen| at dawn|, as noted|, as listed|, as recorded| on arrival|, as on its tag| at the last visit"
    "|, as written in the ledger|, according to the latest survey",
    ". Be exact|. Ask the curator|. Copy it from the card|. It is printed on the certificate"
    "|. The curator keeps it on file for the yearly inventory",
    ". It goes on the plaque|. Visitors will see it in the exhibition guide"
    "|. It is compared with the entry that was made when the collection was first catalogued",
)


def inventions(
    kind: str, is_list: bool, name_length: int | None, text_length: int, separator: str, rng: random.Random
) -> Iterator[tuple[list[str], str, str]]:
    """The words of a name, and a description and its padding, of just these lengths. Many draws fail."""
    forms, by_length = _QUESTIONS if kind == "boolean" else _LISTS if is_list else _NOUN_PHRASES, _endings()
    for _ in range(_TRIES if kind in _TRAITS else 0):
        thing, trait, form = one_of(_THINGS, rng), one_of(_TRAITS[kind], rng), one_of(forms, rng)
        start = form.format(thing=thing, trait=trait)
        if endings := by_length.get(text_length - len(start)):
            initials = thing[0] + trait[0]
            for words in (
                [thing, trait],
                [thing],
                [trait],
                [thing[0]],
                [initials],
                [trait, "of", "the", thing],
            ):
                if name_length is None or name_length == len(separator.join(words)):
                    yield words, start, one_of(endings, rng)
                    break


@functools.cache
def _endings() -> dict[int, list[str]]:
    by_length: dict[int, list[str]] = {}
    for parts in itertools.product(*(["", *choices.split("|")] for choices in _ENDINGS)):
        by_length.setdefault(sum(map(len, parts)), []).append("".join(parts))
    return by_length
