"""The request loop, with toy jobs and clients."""

import asyncio
from typing import NamedTuple

import pytest

from cipr.core import CiprError
from cipr.support import console
from cipr.support.scheduler import Cache, Client, Scheduler


class Request(NamedTuple):
    key: str
    client: str = "model"


class Response(NamedTuple):
    text: str = ""
    error: str | None = None


class Memory(Cache):
    def __init__(self, **responses):
        self.responses = responses

    def __contains__(self, request):
        return request.key in self.responses

    def __getitem__(self, request):
        return self.responses.get(request.key, Response(error="not asked"))

    def add(self, request, response):
        self.responses[request.key] = response


class Batching(Client):
    """Says each key in capitals, and fails on those that begin with `!`."""

    batched = True

    def __init__(self, capacity):
        self.capacity, self.batches = capacity, []

    def answer(self, requests):
        self.batches.append([request.key for request in requests])
        for request in requests:
            console.logger.info(f"Answering {request.key}")
            yield request, Response(error="no") if request.key[0] == "!" else Response(request.key.upper())


class Awaiting(Client):
    def __init__(self, capacity, answer):
        self.capacity, self._answer = capacity, answer

    def answer(self, requests):
        return ((request, self._answer(request.key)) for request in requests)


def chain(*keys):
    texts = []
    for key in keys:
        (response,) = yield [Request(key)]
        texts.append(response.error or response.text)
    return texts


def run(jobs, cache=None, **clients):
    cache = cache or Memory()
    Scheduler(clients, cache).run("Asking", jobs, 4)
    return cache


def test_progress_follows_the_answers_of_a_model_that_takes_all_questions_first(monkeypatch, capsys):
    monkeypatch.setattr(console, "_PLAIN_PROGRESS_SECONDS", 0)
    run(map(chain, "abac"), model=Batching(8))
    lines = [line.partition(",")[0] for line in capsys.readouterr().err.splitlines()[:-1]]
    assert list(dict.fromkeys(lines)) == [
        "Answering a",
        "Asking 0/4",
        "Asking 1/4",
        "Asking 2/4",
        "Answering b",
        "Asking 3/4",
        "Answering c",
        "Asking 4/4",
    ]


def test_batches_are_filled_across_jobs_and_no_request_is_asked_twice(capsys):
    model, jobs = (
        Batching(3),
        [chain("a", "x"), chain("a", "y", "!"), chain("b", "old"), chain("!"), chain("c")],
    )
    cache = run(jobs, Memory(old=Response("kept")), model=model)
    assert model.batches == [["a", "b", "!"], ["x", "y", "c"]]
    assert "Asked 6 questions; 1 had been answered before." in capsys.readouterr().err
    assert cache.replay(chain("a", "old", "!", "new")) == ["A", "kept", "no", "not asked"]


def test_a_job_is_sent_its_responses_in_the_order_of_its_requests():
    def job():
        got.extend((yield [Request(key) for key in "cabca"]))

    got = []
    run([job()], Memory(b=Response("kept")), model=Batching(1))
    assert [response.text for response in got] == ["C", "A", "kept", "C", "A"]


def test_earlier_errors_are_asked_again_last():
    model = Batching(2)
    run(map(chain, "abc"), Memory(a=Response(error="busy")), model=model)
    assert model.batches == [["b", "c"], ["a"]]


def test_jobs_start_only_as_there_is_room_for_them():
    def jobs():
        for n in range(20):
            assert n - len(cache.responses) < 3
            yield chain(str(n))

    cache = Memory()
    assert len(run(jobs(), cache, model=Batching(3)).responses) == 20


def test_a_slow_request_holds_up_no_other_job():
    others_done = asyncio.Event()

    async def answer(key):
        if key == "slow":
            await asyncio.wait_for(others_done.wait(), 60)
        if key == "d":
            others_done.set()
        return Response(key)

    cache = run([chain("slow"), chain("a", "b", "c"), chain("d")], model=Awaiting(2, answer))
    assert list(cache.responses)[:3] == ["a", "b", "c"]


def test_a_batch_waits_for_the_jobs_that_another_client_holds():
    async def write(key):
        return Response(key)

    def job(n):
        yield [Request(f"write {n}", "writer")]
        yield [Request(f"pick {n}")]

    model = Batching(4)
    run(map(job, range(10)), model=model, writer=Awaiting(1, write))
    assert list(map(len, model.batches)) == [4, 4, 2]


def test_a_client_that_has_never_answered_stops_the_run():
    failing, cache = [f"!{n}" for n in range(70)], Memory()
    with pytest.raises(CiprError, match="the first 64 questions all failed: no"):
        run(map(chain, failing), cache, model=Batching(8))
    assert len(cache.responses) == 64
    assert len(run(map(chain, ["a", *failing]), model=Batching(8)).responses) == 71
