"""Made-up arguments on far-off subjects, for data whose own tools have too few to lend. Model-written."""

import functools
import itertools
import random

from .chance import one_of
from .words import split_words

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


def invent(
    kind: str, is_list: bool, name_length: int | None, text_length: int, separator: str, rng: random.Random
) -> tuple[list[str], str, str] | None:
    """The words of a name, and a description and its padding, of just these lengths. Many draws fail."""
    if kind not in _TRAITS:
        return None
    thing, trait = one_of(_THINGS, rng), one_of(_TRAITS[kind], rng)
    names = [[thing, trait], [thing], [trait], [thing[0]], [thing[0] + trait[0]], [trait, "of", "the", thing]]
    fitting = [words for words in names if name_length in (None, len(separator.join(words)))]
    forms = _QUESTIONS if kind == "boolean" else _LISTS if is_list else _NOUN_PHRASES
    start = one_of(forms, rng).format(thing=thing, trait=trait)
    endings = _endings().get(text_length - len(start))
    return (fitting[0], start, one_of(endings, rng)) if fitting and endings else None


@functools.cache
def _endings() -> dict[int, list[str]]:
    by_length: dict[int, list[str]] = {}
    for parts in itertools.product(*(["", *choices.split("|")] for choices in _ENDINGS)):
        by_length.setdefault(sum(map(len, parts)), []).append("".join(parts))
    return by_length
