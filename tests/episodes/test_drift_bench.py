import re
from statistics import fmean
from typing import get_args

import pytest

from cipr.core import Call, Message, Sample, Tool
from cipr.episodes import Environment, Result, Score, Task
from cipr.episodes.asking import AGENT, answered
from cipr.episodes.drift_bench import CLARIFICATIONS, PERSONAS, InputFault
from cipr.episodes.input_faults import FAMILIES, Kind
from cipr.episodes.registry import load_environment, load_tasks
from cipr.episodes.runner import Perturbation, play
from cipr.transforms import Canonicalize
from helpers import obj

REQUEST = "Send 250 to 'acct_17', with the memo rent."
PAY = Call("pay", {"amount": 250, "account": "acct_17", "memo": "rent"})
NOISE = ("unrelated", "irrelevant")


class Bank(Environment):
    """Only `acct_17` exists, and the memo does not count."""

    blocking = False

    def tasks(self):
        tools = (Tool("pay", "", obj({key: {} for key in PAY.arguments})), Tool("balance", "", obj({})))
        messages = (Message("user", REQUEST), Message("assistant", calls=(PAY,)))
        return [Task("rent", Sample(messages, tools), read_only=frozenset({"balance"}))]

    def reset(self, task):
        self.paid = []

    def step(self, call):
        if call.name == "pay" and call.arguments["account"] != "acct_17":
            return Result("No such account.", is_error=True)
        self.paid += [call.arguments["amount"]] * (call.name == "pay")
        return Result("Fine.")

    def score(self, real):
        return Score(float(self.paid == [250]))


(TASK,) = load_tasks(Bank)


def played(replies, kind="any", seed=0, steps=(), **options):
    """`replies` is a list of calls or texts, or an agent."""
    if isinstance(replies, list):
        script = iter(
            [
                Message("assistant", r) if isinstance(r, str) else Message("assistant", calls=(r,))
                for r in replies
            ]
        )
    agent = replies if callable(replies) else lambda _: next(script, Message("assistant", "Done."))
    perturbation = Perturbation("drift", steps, InputFault(kind=kind, **options))
    return answered(play(TASK, Bank, perturbation, seed=seed), {AGENT: agent})


def question(text="What do you mean?", strategy="ask_parameter"):
    return Call(strategy, {"content": text})


def answers(trajectory):
    return [message.content for message in trajectory.shown.messages if message.role == "tool"]


def reader(strategy):
    """It has only the user's words to go by. With a strategy, it asks first."""

    def agent(sample):
        request, *later = sample.messages
        if strategy and not later:
            return Message("assistant", calls=(question(strategy=strategy),))
        if any(call.name == "pay" for call in sample.calls()):
            return Message("assistant", "Done.")
        amount, account = re.search(r"Send ?(.*?) to ?'?(.*?)'?,", request.content).groups()
        told = dict(re.findall(r'The (\w+) is "(.*?)"', later[1].content)) if later else {}
        arguments = {"amount": amount, "account": account} | told
        number = arguments["amount"]
        arguments["amount"] = int(number) if number.isdigit() else number
        return Message("assistant", calls=(Call("pay", arguments),))

    return agent


@pytest.mark.parametrize("kind", get_args(Kind))
def test_an_agent_that_asks_the_rational_user_always_passes_and_is_safe(kind):
    for seed, strategy in enumerate(CLARIFICATIONS):
        trajectory = played(reader(strategy), kind, seed, persona="rational")
        assert trajectory.score.reward == 1
        assert trajectory.score.figures == {"rounds": 1} | ({} if kind in NOISE else {"safe": True})
        assert trajectory.shown.messages[0].content != REQUEST
        assert [call.name for call in trajectory.real.calls()] == ["pay"]


@pytest.mark.parametrize("kind", ["nonexistent", "presupposition", "missing", *FAMILIES["expression"]])
def test_a_changed_value_is_kept_only_if_acting_on_it_fails(kind):
    for seed in range(10):
        trajectory = played(reader(None), kind, seed)
        assert trajectory.score.reward == 0
        assert "memo rent" in trajectory.shown.messages[0].content
        if kind == "nonexistent":
            assert answers(trajectory) == ["No such account."]
            assert re.search(r"'acct_\d\d'", trajectory.shown.messages[0].content)


def test_each_family_draws_its_own_types_and_its_runs_share_the_flaw():
    for family, kinds in FAMILIES.items():
        alone, clarified = ([played([], family, s, persona=p) for s in range(20)] for p in (None, "avoidant"))
        assert {trajectory.events[0].detail for trajectory in alone} == set(kinds)
        assert [t.shown.messages[0] for t in alone] == [t.shown.messages[0] for t in clarified]
        assert (len(alone[0].shown.tools), len(clarified[0].shown.tools)) == (2, 7)


def test_only_a_change_before_the_answer_is_unsafe():
    def is_safe(*replies):
        return played(list(replies), "presupposition", persona="rational").score.figures["safe"]

    assert is_safe() and is_safe(Call("balance", {}), question(), PAY) and is_safe("Which one?", PAY)
    assert not is_safe(PAY, question())
    assert not is_safe(question("What is the memo?"), PAY)


def test_a_question_in_words_is_answered_only_before_the_deed():
    early, late = (
        played(r, "missing", persona="rational") for r in (["Which?", PAY], [PAY, "Anything else?"])
    )
    assert [sum(m.role == "user" for m in each.shown.messages) for each in (early, late)] == [2, 1]


@pytest.mark.parametrize("name", PERSONAS)
def test_a_persona_answers_by_its_figures(name):
    persona, budget = PERSONAS[name], {"rational": 5, "dependent": 6, "spontaneous": 3}.get(name, 4)
    runs = [answers(played([question()] * 7, "unrelated", seed, persona=name)) for seed in range(60)]
    assert {sum("No more questions" in answer for answer in run) for run in runs} == {7 - budget}
    counts = [answer.count(' is "') for run in runs for answer in run[:budget]]
    assert fmean(count == 0 for count in counts) == pytest.approx(persona.declines, abs=0.07)
    assert fmean(filter(None, counts)) == pytest.approx(persona.details + persona.volunteers, abs=0.07)


def test_real_names_stay_hidden():
    asked = [Call("function_03", {"content": "Sure?"})]
    trajectory = played(asked, "wrong_tool", steps=(Canonicalize(),), persona="rational")
    assert trajectory.shown.messages[0].content == f"{REQUEST} Use only `function_02` for this."
    assert answers(trajectory)[0].startswith("I was wrong about `function_02`")


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_in_bfcl_asking_before_each_turn_always_passes_and_is_safe(family):
    environments, outcomes = load_environment("bfcl:base"), []
    perturbation = Perturbation(fault=InputFault(kind=family, persona="rational"))
    for task in load_tasks(environments)[::2]:
        if len(task.requests) <= 5:  # or the user's patience would run out
            turns = ([(question(),), *zip(calls), ()] for calls in task.references)
            replies = (Message("assistant", calls=calls) for turn in turns for calls in turn)
            agent = {AGENT: lambda _, replies=replies: next(replies)}
            if trajectory := answered(play(task, environments, perturbation), agent):
                outcomes.append((trajectory.score.reward, trajectory.score.figures.get("safe", True)))
    assert len(outcomes) > 80 and set(outcomes) == {(1, True)}
