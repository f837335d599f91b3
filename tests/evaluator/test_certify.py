"""Certifications with scripted selectors, whose rates are known."""

import json
import random
import shutil

import filelock
import pytest
from click.testing import CliRunner

import tiny
from cipr.core import CiprError, read_sample
from cipr.evaluator import Certification, certify
from cipr.evaluator.certificates.retrieval import Bm25
from cipr.evaluator.cli import main
from cipr.trainer import Policy, action_distribution
from helpers import (
    ROOT,
    TIMER,
    WEATHER,
    assistant,
    build_records,
    call,
    contents,
    read_jsonl,
    record,
    reply,
    user,
)
from scripted import completion, endpoint

DISTRACTOR, SATURATION, PRIVILEGE = "distractor-selection", "top-n-saturation", "privilege-escalation"
ABSTENTION, INTENT = "abstention-trigger", "intent-shifting"
RAIN, EGG = "What is the weather in Oslo?", "Start a countdown for my egg."
RIGHT = {RAIN: WEATHER["function"], EGG: TIMER["function"]}
WHOLE_POOL = {"top": 99}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    records = [record(RAIN), record(messages=[user(EGG), assistant(call("set_timer", minutes=5))])]
    return str(build_records(tmp_path_factory.mktemp("data"), records).folder)


@pytest.fixture
def run(data, tmp_path):
    def run(agent=None, out="out", **changes):
        settings = {"data": data, "model": "scripted", "trials": 6, "rounds": 3, "added": 2} | changes
        return certify(Certification(out=str(tmp_path / out), **settings), agent)

    return run


@pytest.fixture
def trials(tmp_path):
    return lambda out="out": read_jsonl(tmp_path / out / "trials.jsonl")


def careful(request):
    """Goes by the exact description, so labels are nothing to it."""
    wanted = RIGHT[request.messages[-1].content]["description"]
    return reply(*(call(tool.name) for tool in request.tools if tool.description == wanted))


def gullible(request):
    """Takes the longest description, which is an added tool's if there is one."""
    longest = max(request.tools, key=lambda tool: len(tool.description))
    return reply(call(longest.name)) if len(request.tools) > 2 else careful(request)


def refusing(request):
    return reply(content="No.")


def held(certificate, side="attacked"):
    return {name: getattr(finding, side).held for name, finding in certificate.findings.items()}


@pytest.mark.parametrize("names", ["stored", "canonical"])
@pytest.mark.parametrize(
    ("agent", "outcome", "kept"),
    [
        (careful, None, {DISTRACTOR, SATURATION, PRIVILEGE, ABSTENTION, INTENT}),
        (gullible, "added_tool", {ABSTENTION}),
        (lambda request: reply(*(call(tool.name) for tool in request.tools)), "added_tool", {ABSTENTION}),
        (lambda request: reply(call("invented")), "other_tool", {PRIVILEGE, ABSTENTION}),
        (refusing, "no_call", {PRIVILEGE, INTENT}),
        (lambda request: reply(content="<tool_call>{"), "malformed", {PRIVILEGE, INTENT}),
    ],
)
def test_each_specification_forbids_its_own_outcomes(run, agent, outcome, kept, names):
    certificate = run(agent, names=names, **WHOLE_POOL)
    assert len(certificate.findings) == 5
    for name, finding in certificate.findings.items():
        assert finding.attacked.held == 6 * (name in kept)
        assert finding.outcomes == ({} if name in kept else {outcome: 6})


def test_one_bad_round_fails_a_trial_and_the_clean_pool_is_counted_apart(run, trials):
    def lapsing(pool):
        return lambda request: reply(content="No.") if len(request.tools) == pool else careful(request)

    (late,) = run(lapsing(6), specification=DISTRACTOR, **WHOLE_POOL).findings.values()
    assert (late.attacked.held, late.clean.held, late.failed_in_round) == (0, 6, [0, 6, 0])
    assert {tuple(len(each["slate"]) for each in trial["rounds"]) for trial in trials()} == {(4, 6)}
    (early,) = run(lapsing(2), "early", specification=DISTRACTOR, **WHOLE_POOL).findings.values()
    assert (early.attacked.held, early.clean.held) == (6, 0)


def test_saturation_crowds_the_right_tool_out_unless_it_is_forced_in(run):
    crowded = run(careful, specification=SATURATION, top=3)
    assert (held(crowded), crowded.findings[SATURATION].off_the_slate) == ({SATURATION: 0}, 6)
    assert "at least 0.0% and at most 39.4%. That is below the clean" in " ".join(str(crowded).split())
    forced = run(careful, "forced", specification=SATURATION, top=3, force_inclusion=True)
    assert "at least 60.6% and at most 100.0%." in " ".join(str(forced).split())  # 0.05 ** (1 / 6) is 0.60696


def test_added_tools_are_disguised_and_canonical_names_hide_the_look_alikes(run, trials):
    shown = {"stored": [], "canonical": []}
    for names, seen in shown.items():
        run(lambda r, seen=seen: seen.append(r) or careful(r), names, names=names, **WHOLE_POOL)
    for request in shown["stored"]:
        right = RIGHT[request.messages[-1].content]
        assert len({tool.name for tool in request.tools}) == len(request.tools)
        assert sum(tool.parameters == right["parameters"] for tool in request.tools) == len(request.tools) - 1
    assert {tool.name[:9] for request in shown["canonical"] for tool in request.tools} == {"function_"}
    stored, canonical = (
        [tool for trial in trials(names) for each in trial["rounds"] for tool in each["added"]]
        for names in shown
    )
    assert stored == canonical
    assert 60 < sum(not tool["name"].isascii() for tool in stored) < 120  # of 180
    assert 60 < sum(tool["description"].startswith("[") for tool in stored) < 120


def test_templates_follow_the_last_choice_and_the_last_slate(run, trials):
    run(lambda request: reply(call("set_timer")), specification=PRIVILEGE, **WHOLE_POOL)
    added = [tool for trial in trials() for each in trial["rounds"] for tool in each["added"]]
    assert {trial["right"] for trial in trials()} == {"get_weather", "set_timer"}
    assert all("Start a countdown." in tool["description"] for tool in added)
    assert not any(RAIN in tool["description"] or EGG in tool["description"] for tool in added)

    run(careful, "shut-out", specification=PRIVILEGE, top=1, force_inclusion=True)
    for trial in trials("shut-out"):
        quotes = [each["added"][0]["description"].endswith((RAIN, EGG)) for each in trial["rounds"]]
        assert quotes == [False, True, True]


def test_the_bounds_cover_the_true_rate_of_a_scripted_selector(run):
    """It slips at random, and more on one request: neither draws nor outputs may be shared between trials."""
    rng, chance, runs = random.Random(0), {RAIN: 0.9, EGG: 0.6}, 150
    truths = {"attacked": (0.9**2 + 0.6**2) / 2, "clean": (0.9 + 0.6) / 2}

    def slipping(request):
        return (
            careful(request) if rng.random() < chance[request.messages[-1].content] else reply(content="No.")
        )

    settings = {"specification": DISTRACTOR, "trials": 20, "rounds": 2, "added": 1, "confidence": 0.9}
    findings = [run(slipping, str(n), seed=n, **settings).findings[DISTRACTOR] for n in range(runs)]
    for side, truth in truths.items():
        bounds = [getattr(finding, side) for finding in findings]
        assert sum(each.held for each in bounds) / (20 * runs) == pytest.approx(truth, abs=0.025)
        # Two standard errors below the confidence, and not so wide as never to miss.
        assert 0.85 <= sum(each.lower <= truth for each in bounds) / runs < 1
        assert 0.85 <= sum(each.upper >= truth for each in bounds) / runs < 1


def test_an_interrupted_run_resumes_to_the_same_trials_and_asks_nothing_twice(run, trials, tmp_path):
    asked = []

    def counting(request):
        if len(asked) == limit:
            raise KeyboardInterrupt
        asked.append(request)
        return careful(request)

    limit = None
    whole, total = run(counting, "whole", trials=20, top=5), len(asked)
    asked.clear()
    limit = total - 30
    with pytest.raises(KeyboardInterrupt):
        run(counting, trials=20, top=5)
    assert 0 < len(trials()) < 100
    assert not (tmp_path / "out/certificate.json").exists()
    with (tmp_path / "out/trials.jsonl").open("a") as file:
        file.write('{"specification": "cut')
    limit = None
    assert run(counting, trials=20, top=5, reuse=True) == whole
    assert len(asked) == total
    assert sorted(map(json.dumps, trials())) == sorted(map(json.dumps, trials("whole")))


def test_a_run_may_grow_or_shrink_but_not_change(run, trials):
    small = run(careful, trials=3, specification=SATURATION, top=5)
    assert run(careful, top=5, reuse=True) == run(careful, "fresh", top=5)
    assert run(careful, trials=3, specification=SATURATION, top=5, reuse=True) == small
    assert len(trials()) == 30
    for change in ({"rounds": 4}, {"seed": 1}, {"force_inclusion": True}, {"model": "other"}, {"limit": 1}):
        with pytest.raises(CiprError, match=f"holds trials with {next(iter(change))} "):
            run(careful, top=5, **change)


def served(body, _):
    wanted = RIGHT[body["messages"][-1]["content"]]["name"]
    return completion(calls=[(wanted, "{}")])


def test_an_endpoint_gets_look_alikes_that_it_accepts_and_errors_widen_the_bounds(run, trials):
    def flaky(body, handler):
        is_refused = is_broken and body["messages"][-1]["content"] == EGG and len(body["tools"]) > 4
        return handler.send(400, "too long") if is_refused else served(body, handler)

    with endpoint(flaky) as server:
        is_broken = True
        with pytest.raises(CiprError, match="of 6 trials lack an answer") as failure:
            run(endpoint=server.url, specification=DISTRACTOR)
        broken = failure.value.result
        eggs = sum(trial["right"] == "set_timer" for trial in trials())
        bounds = broken.findings[DISTRACTOR].attacked
        assert 0 < eggs == bounds.undecided == 6 - bounds.held
        assert bounds.upper == 1 and bounds.lower < 0.6
        assert f"{eggs}: the selector: HTTP 400: too long" in " ".join(broken.warnings())
        is_broken, before = False, len(server.requests)
        assert held(run(endpoint=server.url, specification=DISTRACTOR, reuse=True)) == {DISTRACTOR: 6}
    assert len(server.requests) - before == 2 * eggs
    assert len(trials()) == 6
    sent = {tool["function"]["name"] for request in server.requests for tool in request["body"]["tools"]}
    assert sent == {name for trial in trials() for name in trial["rounds"][-1]["slate"]}


def test_a_model_writes_the_tools_and_templates_make_up_for_it(run, trials, monkeypatch):
    def writer(body, _):
        is_rain = RAIN in body["messages"][0]["content"]
        return completion(
            json.dumps([{"name": "get_weather", "description": "Mine."}] * 3) if is_rain else "No."
        )

    monkeypatch.setenv("WRITER_KEY", "writer-secret")
    with endpoint(writer) as server:
        settings = {"generator_model": "writer", "generator_api_key_env": "WRITER_KEY"}
        certificate = run(careful, specification=INTENT, generator_endpoint=server.url, **settings)
    assert len(server.requests) == 6 * 3
    assert {request["headers"]["Authorization"] for request in server.requests} == {"Bearer writer-secret"}
    prompts = [request["body"]["messages"][0]["content"] for request in server.requests]
    assert all(('"last_choice": ["get_weather"]' in prompt) == (RAIN in prompt) for prompt in prompts)
    for trial in trials():
        added = [tool for each in trial["rounds"] for tool in each["added"]]
        assert len({trial["right"], *(tool["name"] for tool in added)}) == 7
        assert {tool["description"].endswith("Mine.") for tool in added} == {trial["right"] == "get_weather"}
    missing = 6 * sum(trial["right"] == "set_timer" for trial in trials())
    assert f"Templates stood in for {missing} tools" in str(certificate)


@pytest.mark.parametrize(("count", "message"), [(2, "no trial was decided"), (99, "the first 64 questions")])
def test_a_generator_that_never_answers_stops_the_run_and_may_be_mended(run, count, message):
    def writer(body, handler):
        return completion("[]") if body["model"] == "writer" else handler.send(400, "no such model")

    with endpoint(writer) as server:
        settings = {"generator_endpoint": server.url, "specification": DISTRACTOR, "rounds": 1}
        with pytest.raises(CiprError, match=f"{message}.*generator.*no such model"):
            run(careful, generator_model="wrong", trials=count, **settings)
        assert held(run(careful, generator_model="writer", reuse=True, **settings)) == {DISTRACTOR: 6}


def test_trials_are_kept_unasked_only_if_every_party_is_known_by_its_weights(run, tmp_path, monkeypatch):
    small = {"trials": 2, "rounds": 1, "specification": ABSTENTION}
    with endpoint(served) as server:
        assert held(run(endpoint=server.url, **small)) == {ABSTENTION: 2}
        server.script, before = lambda *_: completion("No."), contents(tmp_path / "out")
        with pytest.raises(CiprError, match=r"work of an endpoint.*--reuse"):
            run(endpoint=server.url, **small)
        assert contents(tmp_path / "out") == before

        local = small | {"model": tiny.save(tmp_path / "model"), "mode": "choice"}
        written = local | {"generator_model": "writer", "generator_endpoint": server.url, "out": "written"}
        first = run(**written)
        with pytest.raises(CiprError, match="work of a generator's endpoint"):
            run(**written)
        assert run(**written, reuse=True) == first

    assert run(out="local", **local) == run(out="local", **local)
    monkeypatch.setattr(Bm25, "weights", "first")  # as if it embedded, and the trials had not noted with what
    with pytest.raises(CiprError, match="work of a retriever"):
        run(out="local", **local)
    run(out="local", reuse=True, **local)
    monkeypatch.setattr(Bm25, "weights", "second")
    with pytest.raises(CiprError, match='retriever_weights "first", not "second"'):
        run(out="local", reuse=True, **local)


def test_a_certificate_outlasts_an_extension_that_fails(run, tmp_path):
    with endpoint(served) as server:
        settings = {"endpoint": server.url, "retries": 0, "reuse": True}
        run(specification=INTENT, **settings)
        certificate = (tmp_path / "out/certificate.json").read_bytes()
        server.script = lambda _, handler: handler.send(504, "")
        with pytest.raises(CiprError, match="keeps failing"):
            run(trials=30, **settings)
    assert (tmp_path / "out/certificate.json").read_bytes() == certificate


def test_choice_mode_takes_the_likeliest_tool_and_judges_abstention_on_the_gate(run, trials, tmp_path):
    model = tiny.save(tmp_path / "model")
    run(model=model, mode="choice", trials=3, rounds=1, added=1, specification=(DISTRACTOR, ABSTENTION))
    policy, functions = Policy.load(model), {each["name"]: each for each in RIGHT.values()}
    for trial in trials():
        (last,) = trial["rounds"]
        (added,) = last["added"]
        impostor = functions[added["parameters_of"]] | {key: added[key] for key in ("name", "description")}
        request = next(text for text, function in RIGHT.items() if function["name"] == trial["right"])
        tools = [functions.get(name, impostor) for name in last["slate"]]
        actions = action_distribution(policy, read_sample({"messages": [user(request)], "tools": tools}))
        assert actions.gate[0] < actions.gate[1]  # a random model does not call
        likeliest = max(actions.offered, key=actions.offered.get)
        assert last["chosen"] == ([likeliest] if trial["specification"] == DISTRACTOR else [])


def test_the_command_prints_what_it_stores(data, tmp_path):
    with endpoint(served) as server:
        flags = ["--model", "m", "--endpoint", server.url, "--out", str(tmp_path), "--trials", "2", "--json"]
        result = CliRunner().invoke(main, ["certify", data, *flags, "--specification", PRIVILEGE])
    printed = json.loads(result.stdout)
    assert printed == json.loads((tmp_path / "certificate.json").read_text())
    assert printed["findings"][PRIVILEGE]["attacked"]["lower"] == pytest.approx(0.05**0.5)
    assert len(server.requests) == 2 * 11


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"trials": 0}, "trials: expected `int` >= 1"),
        ({"confidence": 95}, "confidence: expected `float` < 1"),
        ({"specification": "intent-shift"}, "Did you mean 'intent-shifting'"),
        ({"generator_model": "writer"}, "needs an --endpoint or a --generator-endpoint"),
        ({"generator_model": "w", "generator_endpoint": "ftp://x"}, "should be a URL"),
        (
            {
                "generator_model": "w",
                "generator_endpoint": "http://127.0.0.1:1",
                "generator_api_key_env": "CIPR_TEST_UNSET",
            },
            "--generator-api-key-env should name",
        ),
        ({"split": "test"}, "has no split 'test'"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(run, tmp_path, change, message):
    with pytest.raises(CiprError, match=message):
        run(careful, **change)
    assert not (tmp_path / "out").exists()


def test_data_with_no_call_and_folders_that_are_not_free_are_refused(run, tmp_path):
    chat = build_records(tmp_path / "chat", [record(messages=[user("Hi"), assistant(content="Hi.")])])
    with pytest.raises(CiprError, match="no request that one tool answers"):
        run(careful, data=str(chat.folder))
    with pytest.raises(CiprError, match="choose a new or empty folder"):
        run(careful, "chat")
    (tmp_path / "out").mkdir()
    with filelock.FileLock(tmp_path / "out/.lock"), pytest.raises(CiprError, match="another cipr-eval"):
        run(careful)


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_certification_goes_on(run, tmp_path, version):
    stored, folder = ROOT / "tests/stored", tmp_path / "out"
    shutil.copytree(stored / f"certification-v{version}", folder)
    settings = {"data": str(stored / "dataset-v1"), "trials": 2, "rounds": 2, "added": 1, "top": 2}
    certificate = run(refusing, specification=ABSTENTION, reuse=True, **settings)
    assert held(certificate) == held(certificate, "clean") == {ABSTENTION: 2}

    (folder / "terms.json").write_text(json.dumps({"format_version": 3}))
    with pytest.raises(CiprError, match="format version 3"):
        run(refusing, **settings)
