"""An async agent gives what a plain one gives, wherever it is called from."""

import asyncio
import signal
import threading

import pytest

from cipr.core import Call, CiprError, Message
from cipr.evaluator import Certification, Evaluation, audit, certify, evaluate
from helpers import build_records, call, record, reply

REWORDED = {"canonicalize": False, "perturbations": {"wrap": [{"reword_request": {"variant": "wrap"}}]}}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    records = [record(f"Oslo {n}?") for n in range(6)]
    return str(build_records(tmp_path_factory.mktemp("data"), records, **REWORDED).folder)


@pytest.fixture
def settings(data, tmp_path):
    return lambda out="run", kind=Evaluation, **more: kind(
        data=data, model="m", out=str(tmp_path / out), **more
    )


def plain(request):
    """Its first call about one town is invalid, which gives repair something to do."""
    return reply(call("get_weather", city=1 if "3" in request.messages[-1].content else "Oslo"))


async def awaited(request):
    await asyncio.sleep(0)
    return plain(request)


class Application:
    async def __call__(self, request):
        return plain(request)


@pytest.mark.parametrize("agent", [awaited, Application(), lambda request: awaited(request)])
def test_anything_that_returns_an_awaitable_is_an_agent(settings, agent):
    summary = evaluate(settings(repair=True), agent)
    assert summary == evaluate(settings("plain", repair=True), plain)
    assert summary.repair["call"][0].repair.recovered == 1


def test_every_command_takes_one_while_a_loop_is_running_as_in_a_notebook(settings):
    def cell(name, agent):
        return (
            evaluate(settings(f"{name}-run"), agent),
            audit(settings(f"{name}-audit"), 2, agent),
            certify(settings(f"{name}-trials", Certification, trials=3, rounds=2), agent),
        )

    async def notebook():
        return cell("async", awaited)

    assert asyncio.run(notebook()) == cell("plain", plain)


def test_requests_overlap_up_to_the_concurrency_on_one_loop(settings):
    together, running, counts, loops = asyncio.Barrier(3), [], [], set()

    async def agent(request):
        running.append(request)
        counts.append(len(running))
        loops.add(asyncio.get_running_loop())
        await asyncio.wait_for(together.wait(), 60)
        running.pop()
        return plain(request)

    assert evaluate(settings(concurrency=3), agent).health.errors == {}
    assert (max(counts), len(counts), len(loops)) == (3, 12, 1)


def test_a_plain_agent_stays_in_the_callers_thread(settings):
    threads = set()
    evaluate(settings(), lambda request: threads.add(threading.current_thread()) or plain(request))
    assert threads == {threading.current_thread()}


async def failing():
    raise ValueError


async def interrupted():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    await asyncio.Event().wait()


@pytest.mark.parametrize(("ending", "raised"), [(failing, ValueError), (interrupted, KeyboardInterrupt)])
def test_an_exception_or_ctrl_c_cancels_the_rest_and_keeps_the_answers(settings, ending, raised):
    asked, cancelled = [], []

    async def agent(request):
        asked.append(request)
        if len(asked) == 1:
            try:
                await asyncio.Event().wait()
            finally:
                cancelled.append(request)
        return await ending() if len(asked) == 7 else plain(request)

    with pytest.raises(raised):
        evaluate(settings(concurrency=2), agent)
    assert cancelled == asked[:1]
    asked.clear()
    summary = evaluate(settings(reuse=True), lambda request: asked.append(request) or plain(request))
    assert (summary.health.errors, len(asked)) == ({}, 12 - 5)


def test_what_it_returns_must_be_a_message(settings):
    async def agent(request):
        return "Hello."

    with pytest.raises(CiprError, match=r"the agent returned str, not a cipr\.core\.Message"):
        evaluate(settings(), agent)


def test_an_agents_reply_may_have_no_text_but_not_fields_of_another_type(settings):
    def agent(arguments):
        return lambda request: Message("assistant", None, calls=(Call(request.tools[0].name, arguments),))

    with pytest.raises(
        CiprError, match=r"not valid: Expected `object`, got `str` - at `\$.calls\[0\].arguments`"
    ):
        evaluate(settings(), agent('{"city": "Oslo"}'))
    assert evaluate(settings(), agent({})).measures["call"][0].call_rate.value == 1
