"""Whether spoiled answers are the fault of a worker or of a client."""

import pytest

from epd_proxy.fleet.suspicion import Suspicion
from tests.pipeline.fleets import Model, name_of, prompt_of


def play(answers):
    """`answers` is like "1:d1 2:d2!": a client, a worker, and "!" if the answer was spoiled.

    One comes each second, and the last at time 0. Returns the suspicion and whom it has blamed.
    """
    model, suspicion, blamed = Model("d1 d2 d3"), Suspicion(), set()
    for now, answer in enumerate(answers.split(), start=1 - len(answers.split())):
        client, name = answer.removesuffix("!").split(":")
        if not answer.endswith("!"):
            suspicion.served(getattr(model, name), int(client))
        elif suspicion.spoiled(getattr(model, name), int(client), now - 0.5, now):
            blamed.add(name)
    return suspicion, " ".join(sorted(blamed))


@pytest.mark.parametrize(
    ("answers", "expected"),
    [
        pytest.param("1:d1! 1:d2 " * 8, "d1", id="served elsewhere"),
        pytest.param("1:d1! 1:d2 " * 5, "", id="too little evidence"),
        pytest.param("1:d1! 1:d2! 1:d3! " * 30, "", id="fails everywhere"),
        pytest.param("1:d1! " * 100, "", id="never tried elsewhere"),
        pytest.param("1:d1! 2:d2 " * 30, "", id="only another client is served"),
        pytest.param("1:d1! 1:d2 2:d1 " * 30, "", id="good answers in between"),
        pytest.param(" ".join(f"{n}:d1!" for n in range(20)), "d1", id="many clients"),
    ],
)
def test_who_is_at_fault(answers, expected):
    assert play(answers)[1] == expected


@pytest.mark.parametrize(
    ("answers", "now", "expected"),
    [
        ("1:d1! " * 2, 0.1, None),
        ("1:d1! " * 3, 0.1, "d1"),
        ("1:d1! " * 3, 1, None),
        ("1:d1! " * 7, 1, "d1"),
        ("1:d1! " * 100, 31, None),
        ("2:d1! " * 3, 0.1, None),
        ("1:d1! " * 3 + "1:d2! " * 3, 0.1, "d2"),
        ("1:d1! " * 5 + "2:d1", 0.1, None),
    ],
)
def test_which_worker_the_first_client_avoids(answers, now, expected):
    avoided = play(answers)[0].avoided(1, now)
    assert (avoided and name_of(avoided)) == expected


def test_calls_that_overlap_count_as_one_failure():
    model, suspicion = Model("d1 d2"), Suspicion()
    suspicion.served(model.d2, 1)
    verdicts = set()
    for work in [model.send(model.d1, prompt_of("a", 1)) for _ in range(30)]:
        model.finish(work, 1)
        verdicts.add(suspicion.spoiled(model.d1, 1, 0, 1))
    assert verdicts == {0}


@pytest.mark.parametrize("clients", [1, 50])
def test_one_bad_prompt_is_no_evidence_however_often_it_is_sent(clients):
    model, suspicion = Model("d1 d2"), Suspicion()
    for now in range(50):
        suspicion.served(model.d2, now % clients)
        assert not suspicion.spoiled(model.d1, now % clients, now - 0.5, now, prompt=7)
