"""English for tools that come with no templates: a tool's goal, a name for each argument, and a request.

A model may see only descriptions, so words are taken from a name only where the description has them too.
"""

import random
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...core.records import Tool
from ...transforms.words import as_words, split_words

# For each action: the verbs that descriptions use, and those that a person might use for any of them.
_ACTIONS = {
    "get": ("get retrieve fetch obtain show view describe", "get|fetch|pull up|look up|show"),
    "read": ("read", "read|open|show"),
    "list": ("list enumerate", "list|show|pull up"),
    "search": ("search find query", ""),
    "create": ("create make", "create|make|set up"),
    "add": ("add append insert", ""),
    "update": ("update modify edit change patch", "update|change|edit|modify"),
    "delete": ("delete remove erase", "delete|remove|get rid of"),
    "change": ("move rename upload write put set push merge fork start stop cancel book place send", ""),
    "unknown": (
        "run execute build pull load open check validate convert calculate compute scan analyze generate "
        "provide return close copy compare count download display fill lock exchange transfer look",
        "",
    ),
}
_ACTION_OF = {verb: action for action, (verbs, _) in _ACTIONS.items() for verb in verbs.split()}
_READING = {"get", "read", "list", "search"}
_WRITING = {"create", "add", "update", "change"}
_FILLER = frozenset(split_words("a an the of for to in on by from with and or all its your my this that new"))
_LONG, _TOO_LONG = 10, 20  # words
_SENTENCE_END = re.compile(r"[.!?:;](\s|$)|\n\s*([\n*-]|[A-Z][a-z]+\s)| - |, (if|which)\b")
_BY_ID = re.compile(r"(?i) (based on|identified by|given|by) (\w+ ){0,3}ID( supplied)?$")
_LINK = re.compile(r"\[([^\[\]]*)\]\([^()]*\)")
_PADDING = re.compile(
    r"\s\([^()]*\)|[*`]|^(Use this tool to|This tool|Recursively) "
    r"|\b(multiple|specific) |((?<=\ba )|(?<=\ban )|(?<=\bthe ))(single|specified|given|existing) "
)


class Goal(NamedTuple):
    action: str
    verbs: tuple[str, ...]  # none if the tool's text has no verb that we know
    objects: tuple[str, ...]  # wordings of what the verb acts on
    words: frozenset[str]  # the stems that every wording has
    known: frozenset[str]  # the stems of the whole description

    @property
    def only_reads(self) -> bool | None:
        """None where the verbs do not make it plain."""
        actions = {self.action, *(_ACTION_OF.get(word, "unknown") for word in self.words)} - {"unknown"}
        if self.action == "unknown" or (self.action in _READING and not actions <= _READING):
            return None
        return self.action in _READING

    def could_mean(self, other: "Goal") -> bool:
        """Whether a request for this goal might be met by the other's tool."""
        actions = {self.action, other.action}
        is_alike = len(actions) == 1 or "unknown" in actions or actions <= _READING
        is_alike |= actions <= _WRITING and actions != {"create", "update"}
        return is_alike and (self.words <= other.known or other.words <= self.words)


def goal_of(tool: Tool) -> Goal:
    text = tool.description.strip() or as_words(tool.name)
    sentence, known = _first_sentence(text), _stems(text)
    named = split_words(_BY_ID.sub("", as_words(tool.name)))
    first, _, rest = sentence.partition(" ")
    described_verb = _verb(first) if rest else ""
    if described_verb == "return" and "return" not in named:  # an answer, not a parcel
        described_verb = "get"
    named_verb = next((word for word in named if word in _ACTION_OF), "")
    verb = described_verb or named_verb
    actions = {_ACTION_OF[word] for word in (described_verb, named_verb) if word}
    agree = len(actions) <= 1 or actions <= _READING

    objects = [rest] if described_verb else []
    nouns = [word for word in named if word != named_verb]
    if named_verb and agree and nouns and nouns[0] not in _FILLER and _stems(" ".join(nouns)) <= known:
        is_plural = nouns[-1].endswith("s") and not nouns[-1].endswith(("ss", "us"))
        article = "a" if actions <= {"create", "add"} else "the"
        short = _with_articles(" ".join(nouns if is_plural and article == "a" else [article, *nouns]))
        if verb == "search":
            short = f"for {short.removeprefix('the ') if is_plural else short}"
        if is_plural or described_verb != "list":  # `bucket_list` does not "show the bucket"
            objects = [short] + (objects if len(rest.split()) <= _LONG else [])
    if not objects:
        return Goal("unknown", (), (sentence or as_words(tool.name),), _stems(sentence), known)
    action = _ACTION_OF[verb] if agree else "unknown"
    has_synonyms = _ACTIONS[action][1] and not re.match(r"(or|and|for|up|out)\b", rest)
    verbs = _ACTIONS[action][1].split("|") if has_synonyms else [verb]
    return Goal(action, tuple(verbs), tuple(objects), frozenset.intersection(*map(_stems, objects)), known)


def _stems(text: str) -> frozenset[str]:
    words = (word for word in split_words(text) if word not in _FILLER)
    return frozenset(re.sub("(?<=..)s$", "", re.sub("ies$", "y", word)) for word in words)


def _opening_words(description: str) -> str:
    """A description up to its first stop, on one line and without links."""
    return " ".join(_SENTENCE_END.split(_LINK.sub(r"\1", description.strip()[:1000]))[0].split())


def _first_sentence(text: str) -> str:
    sentence = _BY_ID.sub("", _PADDING.sub("", _opening_words(text)))
    if len(sentence.split()) > _TOO_LONG:
        sentence = " ".join(sentence.split(", ")[0].split()[:_TOO_LONG])
    return _with_articles(re.sub(r"\byour\b", "my", sentence))


def _verb(word: str) -> str:
    word = word.lower()
    forms = (word, word.removesuffix("s"), word.removesuffix("es"), re.sub("ies$", "y", word))
    return next((form for form in forms if form in _ACTION_OF), "")


def _with_articles(text: str) -> str:
    """Mend `an file` and `a issue`, where the spelling tells."""
    return re.sub(r"\ba (?=[aeio])", "an ", re.sub(r"\ban (?=[bcdfgj-np-tv-z][a-z])", "a ", text))


# From a goal and its details to a request.

_MAX_LABEL_WORDS = 6
_NOT_A_NOUN = re.compile(
    r"(if|whether|when|how|what|which|set|use|only|must|can|should|true|this|for|to|by|possible)\b"
    r"|\w+ (when|if|this)\b"
    r"|(filter|sort|return|include|specif|limit|control|allow|enable|search|skip|determine|indicate)\w* "
    r"(results?|by|the|a|an|only|whether|for|entries|which)\b",
    re.IGNORECASE,
)
_IDENTIFYING = re.compile(r"(?:(.+) )?(name|ID|number|path)")
_PREPOSITION = r"(in|on|from|to|for|of|with|at|as|by)\b"
_NOUN_PHRASE = rf"\b(an?|the) (?P<noun>((?!{_PREPOSITION})\w+ )*?(?P<head>{{}}))(?=$| {_PREPOSITION})"
_OPENINGS = (
    "{}.",
    "Please {}.",
    "Can you {}?",
    "Could you {}?",
    "I need you to {}.",
    "I'd like you to {}.",
    "Would you {}, please?",
    "Go ahead and {}.",
    "When you get a moment, {}.",
)
_WITHOUT_A_VERB = ("I need this: {}.", "Help me with this: {}.", "Here is what I'm after: {}.")
_CLAUSES = (
    ("{}.", "the {label} {be} {words}"),
    ("Use {}.", "{words} as the {label}"),
    ("Go with {}.", "{words} for the {label}"),
    ("{}.", "the {label} should be {words}"),
)


class Detail(NamedTuple):
    """An argument, and how a person would give it."""

    key: str
    label: str
    value: Any
    words: str


def request(goal: Goal, details: Sequence[Detail], rng: random.Random) -> str:
    target, left = rng.choice(goal.objects), list(details)
    if goal.verbs:
        target, left = _woven(target, left, goal)
        if 0 < len(left) <= 2 and all(map(_is_brief, left)) and " with " not in target and rng.random() < 0.5:
            target, left = f"{target} with {listing([f'{d.label} {d.words}' for d in left])}", []
        sentences = [rng.choice(_OPENINGS).format(f"{rng.choice(goal.verbs)} {target}")]
    else:
        sentences = [rng.choice(_WITHOUT_A_VERB).format(target)]
    rng.shuffle(left)
    switches = [detail for detail in left if isinstance(detail.value, bool)]
    left = [detail for detail in left if not isinstance(detail.value, bool)]
    for start in range(0, len(left), 3):
        frame, clause = rng.choice(_CLAUSES)
        clauses = [clause.format(label=d.label, words=d.words, be=_be(d)) for d in left[start : start + 3]]
        sentences.append(frame.format(listing(clauses)))
    if switches:
        sentences.append("I want " + listing([f'"{d.label}" to be {d.words}' for d in switches]) + ".")
    return " ".join(sentence[:1].upper() + sentence[1:] for sentence in sentences)


def _woven(target: str, details: list[Detail], goal: Goal) -> tuple[str, list[Detail]]:
    """Say `the table "sales"` for `a table`, and return the details that found no such place."""
    places: dict[tuple[int, int], str] = {}
    left = []
    for detail in details:
        (begin, end), words = _place(detail, target, details, goal) or ((0, 0), "")
        if words and not any(a < end and begin < b for a, b in places):
            places[begin, end] = words
        else:
            left.append(detail)
    for (begin, end), words in sorted(places.items(), reverse=True):
        target = target[:begin] + words + target[end:]
    return target, left


def _place(
    detail: Detail, target: str, details: list[Detail], goal: Goal
) -> tuple[tuple[int, int], str] | None:
    """The noun phrase that this detail identifies, and the words to put in its stead."""
    named = _IDENTIFYING.fullmatch(detail.label)
    noun, kind = named.groups() if named else (detail.label, "")
    if not _is_brief(detail) or (noun and sum(d.label.startswith(noun) for d in details) > 1):
        return None
    if noun or kind == "path":
        found = re.search(_NOUN_PHRASE.format(re.escape(noun) if noun else "file|directory"), target)
    elif kind == "name" and goal.action not in ("create", "add"):
        return None  # it may be a new name for the thing
    else:
        found = re.match(_NOUN_PHRASE.format(r"\w+"), target)
    if not found or target.count(found["head"]) > 1:
        return None
    if found.start() == 0 and goal.action in ("create", "add"):
        link = {"name": "called", "path": "at"}.get(kind)
        return (found.span(), f"{found[0]} {link} {detail.words}") if link else None
    frame = {"ID": "the {} with ID {}", "number": "{} number {}"}.get(kind, "the {} {}")
    return found.span(), frame.format(found["noun"], detail.words)


def _is_brief(detail: Detail) -> bool:
    return type(detail.value) in (str, int, float) and len(detail.label.split()) <= 3


def _be(detail: Detail) -> str:
    return "are" if re.fullmatch(r"(\w+ )?\w+[^su]s( (to|of|for) .*)?", detail.label) else "is"


def label(key: str, description: str, others: tuple[str, ...]) -> tuple[str, bool]:
    """What to call an argument beside those described as `others`, and whether that reads well."""
    name = re.sub(r"\b(id|url|ip|sha)(s?)\b", lambda word: word[1].upper() + word[2], as_words(key))
    phrase = re.sub(r"(?i)^optional\W+", "", description.strip())
    phrase = re.split(r", | \(", _opening_words(phrase))[0]
    phrase = re.sub(r"(?i)^((the|an?) )?(valid |(array|list) of )?", "", phrase)
    if not phrase:
        return "query" if key == "q" else name, True  # canonicalizing describes it by its old name
    phrase = phrase[0].lower() + phrase[1:] if phrase[1:].partition(" ")[0].islower() else phrase
    meant = _stems(name)
    own = _stems(re.sub(r"(?i)\bidentifier\b", "id identifier", description))
    is_described = bool(meant) and meant <= own
    if is_described and len(phrase.split()) > 2 and not any(meant <= _stems(other) for other in others):
        return name, True
    if len(phrase.split()) <= _MAX_LABEL_WORDS and not _NOT_A_NOUN.match(phrase):
        return phrase, True
    return f"{name} ({' '.join(phrase.split()[: 3 * _MAX_LABEL_WORDS])})", False


def listing(parts: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(parts[:-1]), *parts[-1:])))
