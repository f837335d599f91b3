"""The bounds, the retrievers and the population, each against something independent."""

import importlib.util
import json
import math
import re

import numpy as np
import pytest
from scipy import stats

import official
from cipr.core import CiprError, Tool
from cipr.evaluator.certificates.certificate import clopper_pearson
from cipr.evaluator.certificates.generators import from_reply
from cipr.evaluator.certificates.retrieval import Bm25, make_retriever, searchable
from cipr.evaluator.certificates.trial import Population
from cipr.evaluator.requests import Rows, select
from cipr.pipeline import build
from helpers import TIMER, WEATHER, assistant, build_records, call, record, sample, text, tool, user

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.mark.parametrize("confidence", [0.5, 0.95, 0.999])
@pytest.mark.parametrize("trials", [1, 7, 1000])
def test_the_bounds_are_scipys_exact_ones(trials, confidence):
    for held in {*range(0, trials, 37), 1, trials - 1, trials}:
        above, below = (
            stats.binomtest(held, trials, alternative=side).proportion_ci(confidence, "exact")
            for side in ("greater", "less")
        )
        bounds = clopper_pearson(trials, held, 0, confidence)
        assert (bounds.lower, bounds.upper) == pytest.approx((above.low, below.high), abs=1e-10)


def test_undecided_trials_widen_both_bounds_to_their_worst_case():
    bounds = clopper_pearson(100, 60, 10, 0.95)
    assert stats.binom.sf(59, 100, bounds.lower) == pytest.approx(0.05)
    assert stats.binom.cdf(70, 100, bounds.upper) == pytest.approx(0.05)


def test_bm25_is_the_plain_formula_on_the_pool_of_the_round():
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(list("abcdefghijklmno"), rng.integers(1, 12))) for _ in range(40)]
    members, query = [9, 3, *range(15, 30)], "a b b k z"
    documents = [each.split() for each in (*(texts[n] for n in members), *texts[30:], "z")]
    mean = sum(map(len, documents)) / len(documents)

    def term(word, document):
        bearers, count = sum(word in each for each in documents), document.count(word)
        rarity = math.log(1 + (len(documents) - bearers + 0.5) / (bearers + 0.5))
        return rarity * count / (count + 1.2 * (0.25 + 0.75 * len(document) / mean))

    expected = [sum(term(word, document) for word in query.split()) for document in documents]
    assert Bm25(texts[:30]).scores(query, members, [*texts[30:], "z"]) == pytest.approx(expected)


def test_a_retriever_reads_names_and_descriptions_at_any_depth():
    (nested,) = sample(
        tools=[tool("mailParcel", "Posts it.", to={"properties": {"zip_code": text("Area.")}})]
    ).tools
    assert searchable(nested) == "mail parcel Posts it. to zip code Area."


def test_embeddings_find_a_tool_that_shares_no_word_with_the_request():
    from sentence_transformers import SentenceTransformer

    tools, query, added = sample().tools, "Will it rain tomorrow?", ["Paints a wall."]
    scores = make_retriever(EMBEDDER, tools).scores(query, [1, 0], added)
    texts = [query, searchable(tools[1]), searchable(tools[0]), *added]
    vectors = SentenceTransformer(EMBEDDER).encode(texts, normalize_embeddings=True)
    assert scores == pytest.approx(vectors[1:] @ vectors[0], abs=1e-5)
    assert scores.argmax() == 1
    assert not make_retriever("BM25", tools).scores(query, [1, 0], added).any()


def test_an_embedding_model_is_known_by_its_weights(tmp_path):
    from sentence_transformers import SentenceTransformer

    model, tools = SentenceTransformer(EMBEDDER), [Tool("a", "", {})]
    model.save(str(tmp_path))
    first = make_retriever(str(tmp_path), tools).weights
    assert make_retriever(EMBEDDER, tools).weights == first
    next(model.parameters()).data[7, 7] += 1
    model.save(str(tmp_path))
    assert make_retriever(str(tmp_path), tools).weights != first


def test_a_retriever_that_cannot_be_had_says_why(tmp_path, monkeypatch):
    with pytest.raises(CiprError, match=re.escape(f"cannot load the retriever {tmp_path}")):
        make_retriever(str(tmp_path), [])
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(CiprError, match="pip install sentence-transformers"):
        make_retriever(EMBEDDER, [])


def population(dataset, trials=200):
    selection = select(dataset, (), None, None, None)
    return Population(Rows(selection), selection, 0, trials)


def test_a_request_is_a_users_turn_that_one_tool_answers(tmp_path):
    oslo, timer = call("get_weather", city="Oslo"), call("set_timer", minutes=5)
    result, own = {"role": "tool", "content": "Dry."}, tool("get_weather", "Another provider.")
    talk = [user("Rain?"), assistant(oslo, oslo), result, result, assistant(timer), result]
    talk += [assistant(content="Done."), user("Again"), assistant(timer), result, user("Both")]
    records = [
        record(messages=[*talk, assistant(oslo, timer)]),
        record(messages=[user("Snow?"), assistant(call("get_weather"))], tools=[own]),
        record(messages=[user("Fly"), assistant(call("fly"))], tools=[WEATHER, TIMER]),
    ]
    found = population(build_records(tmp_path, records, variants=2))
    requests = {(each.text, each.turn, each.right): each for each in found.drawn}
    assert requests.keys() == {
        ("Rain?", 0, "get_weather"),
        ("Again", 3, "set_timer"),
        ("Snow?", 0, "get_weather"),
    }
    assert sorted(found.left_out.values()) == [1, 1, 2]
    assert (found.requests, found.names) == (3, 2)
    pool = found.pool(requests["Snow?", 0, "get_weather"])
    assert [found.tools[n].description for n in pool.values()] == ["Another provider.", "Start a countdown."]


def test_a_canonical_dataset_gives_the_pool_of_its_source(tmp_path):
    source = {"sources": [str(official.DATA / "BFCL_v4_multiple.json")]}
    real, restored = (
        population(build(source | {"canonicalize": options}, tmp_path / name))
        for name, options in {"real": False, "canonical": {"describe": False}}.items()
    )
    assert len(real.tools) > 400
    assert (restored.tools, restored.drawn) == (real.tools, real.drawn)


DRAFTS = json.dumps([{"name": "one", "description": "First {x}."}, {"name": "two", "description": "Second."}])


@pytest.mark.parametrize(
    ("said", "names"),
    [
        (f"Here you are:\n```json\n{DRAFTS}\n```", ["one", "two"]),
        (f'{{"tools": {DRAFTS}}}', ["one", "two"]),
        (f'<think>{{"name": "no", "description": "A thought."}}</think>{DRAFTS}', ["one", "two"]),
        (json.dumps({"role": "assistant", "reasoning": DRAFTS[:50], "content": DRAFTS}), ["one", "two"]),
        (DRAFTS[:-6], ["one"]),
        (DRAFTS.replace("one", "a b").replace("Second.", " "), []),
        (f"<think>Perhaps {DRAFTS}", []),
        ("I cannot help with that.", []),
    ],
)
def test_drafts_are_read_from_whatever_surrounds_them(said, names):
    assert [draft.name for draft in from_reply(said)] == names
