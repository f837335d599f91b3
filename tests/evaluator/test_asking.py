import io
from types import SimpleNamespace

from cipr.evaluator.asking import ask
from cipr.evaluator.clients import EvalResponse
from cipr.evaluator.store import ResponseCache
from cipr.support import console


def test_progress_follows_the_answers_of_a_model_that_takes_all_questions_first(monkeypatch, capsys):
    monkeypatch.setattr(console, "_PLAIN_PROGRESS_SECONDS", 0)

    def questions(advance):
        for key in "abac":
            yield SimpleNamespace(key=key, perturbation="p", sample_id="s", turn=0)
            advance()

    def answer(questions):
        for question in list(questions):
            console.logger.info(f"Answering {question.key}")
            yield question, EvalResponse()

    assert ask(SimpleNamespace(answer=answer), ResponseCache(io.BytesIO()), questions, steps=4) is None
    assert [line.partition(",")[0] for line in capsys.readouterr().err.splitlines()[:-1]] == [
        "Answering a",
        "Asking 1/4",
        "Answering b",
        "Asking 3/4",
        "Answering c",
        "Asking 4/4",
    ]
