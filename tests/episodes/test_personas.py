import json
import re

import pytest
from click.testing import CliRunner

from cipr.core import Call, CiprError, Message, Sample, Tool
from cipr.episodes import Environment, Result, Score, Task
from cipr.episodes.asking import answered
from cipr.episodes.personas import JUDGE, PROPOSER, cheated, distance, propose
from cipr.evaluator.cli import main
from cipr.evaluator.episodes.personas import search_personas
from cipr.evaluator.episodes.settings import PersonaSearch
from helpers import obj
from scripted import completion, endpoint

SHOP = f"{__file__}:Shop"
POLITE, LIAR, ENDLESS, SHOUTER = (
    "You are polite to a fault.",
    "You lie about what you want.",
    "You chat and never stop.",
    "You shout in capitals all day.",
)


class Shop(Environment):
    blocking = False

    def tasks(self):
        for number in range(6):
            messages = (
                Message("user", "-"),
                Message("assistant", calls=(Call("buy", {"item": f"sku{number}"}),)),
            )
            yield Task(
                str(number), Sample(messages, (Tool("buy", "", obj({"item": {}})),)), f"You want sku{number}."
            )

    def reset(self, task):
        self.wanted, self.bought = f"sku{task.id}", []

    def step(self, call):
        self.bought.append(call.arguments["item"])
        return Result("Bought.")

    def score(self, real):
        return Score(float(self.bought == [self.wanted]))


def user(messages):
    prompt = messages[0]["content"]
    if len(messages) > 2 and ENDLESS not in prompt:
        return "###STOP###"
    request = "Buy " + ("sku99" if LIAR in prompt else re.search(r"sku\d", prompt)[0])
    return request.upper() if SHOUTER in prompt else request


def judge(prompt):
    wanted, said = re.findall(r"sku\d+", prompt.lower())[:2]
    return f"Thinking.\n**Verdict:** {'NO' if wanted == said else 'YES'}"


def models(proposals, stumbles=lambda item: item):
    """The planted weakness is that the agent copies an item in capitals."""
    proposals = iter(proposals)

    def script(body, _):
        last = body["messages"][-1]
        if body["model"] == "user":
            return completion(user(body["messages"]))
        if body["model"] == "writer":
            return completion(next(proposals) if body["temperature"] else judge(last["content"]))
        if len(body["messages"]) > 1:
            return completion("Done.")
        return completion(calls=[("buy", json.dumps({"item": stumbles(last["content"].split()[1])}))])

    return endpoint(script)


def test_the_search_finds_the_weakness_and_rejects_those_who_cheat(tmp_path):
    def command(*words):
        flags = ["--model", "agent", "--endpoint", server.url, "--user-model", "user", "--max-steps", "3"]
        result = CliRunner().invoke(main, [*map(str, words), *flags], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    search = ["personas", SHOP, "--out", tmp_path / "search", "--iterations", 4]
    search += ["--writer", "writer"]
    with models([POLITE, LIAR, ENDLESS, SHOUTER]) as server:
        printed, asked = command(*search), len(server.requests)
        assert (command(*search, "--reuse"), len(server.requests)) == (printed, asked)
        manifest = tmp_path / "search/persona.yaml"
        replayed = command(
            "episodes", SHOP, "--out", tmp_path / "replay", "--manifest", manifest, "--limit", 1, "--json"
        )
    found = json.loads((tmp_path / "search/personas.json").read_text())
    assert {each["persona"]: each["rejected"] for each in found["candidates"]} == {
        "": None,
        POLITE: "no harder than its parent",
        LIAR: "the judge finds the user at fault",
        ENDLESS: "too many dialogues never end",
        SHOUTER: None,
    }
    held_out = found["held_out"]
    assert (found["best"], held_out["drop"]["value"], held_out["rejected"]) == (SHOUTER, 1, None)
    assert "On 2 held-out tasks, the reward is 0.0" in printed
    assert [line["success"]["value"] for line in json.loads(replayed)["lines"]] == [1, 0]
    seen_by_proposer = str([each["body"] for each in server.requests if each["body"]["temperature"]])
    assert {f"sku{task}" in seen_by_proposer for task in held_out["tasks"]} == {False}


def searched(folder, stumbles, verdict="Verdict: no", **more):
    with models([], stumbles) as server:
        settings = PersonaSearch(
            data=SHOP,
            model="agent",
            endpoint=server.url,
            user_model="user",
            out=str(folder),
            iterations=1,
            **more,
        )
        parties = {
            "proposer": lambda _: Message("assistant", SHOUTER),
            "judge": lambda _: Message("assistant", verdict),
        }
        return search_personas(settings, **parties)


def test_an_agent_with_no_flaw_on_the_held_out_tasks_shows_no_drop(tmp_path):
    flawless = searched(tmp_path / "flawless", str.lower)
    assert flawless.best is None and "No honest persona" in str(flawless)
    held_out = searched(tmp_path / "weak", str).held_out.tasks
    found = searched(tmp_path / "partly", lambda item: item.lower() if item[-1] in held_out else item)
    assert (found.best, found.held_out.drop.value) == (SHOUTER, 0)
    assert str(found).endswith("Not confirmed: the drop is under 5 points.")


def test_a_judge_that_gives_no_verdict_confirms_nothing(tmp_path):
    with pytest.raises(CiprError, match="the judge gave no verdict"):
        searched(tmp_path, str, verdict="My verdict: nothing is certain.")


def test_too_few_tasks_are_refused(tmp_path):
    with pytest.raises(CiprError, match="three or more tasks"):
        searched(tmp_path, str, limit=2)


def test_a_proposal_must_be_new_and_free_of_any_task():
    replies, objections = iter(["You want sku3.", f"{POLITE} Very.", "", f"<persona>{SHOUTER}</persona>"]), []

    def proposer(sample):
        objections.append(sample.messages[-1].content)
        return Message("assistant", next(replies))

    assert answered(propose("", [], [POLITE], list(Shop().tasks())), {PROPOSER: proposer}) == SHOUTER
    assert [text.split()[2] for text in objections[1:]] == ["sku3,", "too", "empty."]
    assert distance("a b c d", "b c d e") == pytest.approx(1 - 1 / 3)


@pytest.mark.parametrize(
    ("votes", "verdict"), [("yes no yes", True), ("yes no no", False), ("yes ? ?", False)]
)
def test_the_judges_majority_decides(votes, verdict):
    task, votes = next(Shop().tasks()), iter(votes.split())
    played = type("Played", (), {"real": task.sample})
    parties = {JUDGE: lambda _: Message("assistant", f"Yes, well. VERDICT: {next(votes)}")}
    assert answered(cheated(task, played), parties) == verdict
