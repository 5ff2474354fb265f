"""`decide`, with no socket, event loop or clock. Each row is the failures of one request."""

import pytest

from epd_proxy.fleet.failures import Cause, WorkerError
from epd_proxy.fleet.health import EVERYTHING, Reason
from epd_proxy.pipeline.history import History, Repair
from epd_proxy.pipeline.recovery import Failure, culprits, decide
from epd_proxy.wire.rewrite import Format
from tests.pipeline.fleets import Model, name_of

ERRORS = {
    "refused": (Cause.UNREACHED, 503),
    "dropped": (Cause.BROKEN, 502),
    "late": (Cause.TIMEOUT, 504),
    "stuck": (Cause.TIMEOUT, 504),
    "dead": (Cause.FAILED, 502),
    "busy": (Cause.OVERLOADED, 503),
    "500": (Cause.FAILED, 502),
    "400": (Cause.REJECTED, 400),
    "404": (Cause.REJECTED, 404),
}
EMBEDDINGS = {"formats": {"image": Format.JSON}}
RESUMABLE = {"has_answered": True, "can_resume": True}
NINE = " ".join(f"d{n}" for n in range(9))


def play(model, failures, history=None, **facts):
    """The action after each of `failures`, which is text like "d1 500, d2 late"."""
    history, actions = history or History(), []
    for now, text in enumerate(failures.split(", "), start=1):
        name, kind = text.split()
        worker = getattr(model, name)
        workers = {stage: (pool.up[0], None) for stage, pool in model.fleet.pools.items()}
        workers[worker.stage] = (worker, None)
        workers.pop("encode", None)
        error = WorkerError(worker, *ERRORS[kind], text, facts.get("began_at", now))
        error.is_stuck = kind == "stuck"
        known = {"max_retries": 2, "budget": 100, "is_gone": kind == "dead"} | facts
        known.pop("began_at", None)
        peers = model.fleet.pools[worker.stage].up
        actions.append(decide(history, Failure(error, now, peers, workers, **known)))
        history = actions[-1].history
    return actions


def shown(action):
    if action.error:
        return "stop"
    return {"keep": "retry", "forget": "forget", "rename": "rename"}[action.encodings]


@pytest.mark.parametrize(
    ("layout", "failures", "facts", "expected"),
    [
        ("d1", "d1 500, d1 dropped, d1 500", {}, "retry retry stop"),
        ("d1", "d1 500", {"max_retries": 0}, "stop"),
        ("d1", "d1 500", {"budget": 0.9}, "stop"),
        ("d1", "d1 500, d1 500", {"budget": 1.5}, "retry stop"),
        ("d1 d2", "d1 dropped", {"has_answered": True}, "stop"),
        ("d1 d2", "d1 dropped, d2 late, d1 busy, d2 500", RESUMABLE, "retry retry retry stop"),
        ("d1 d2", "d1 dropped", RESUMABLE | {"max_retries": 0, "budget": 0}, "retry"),
        ("d1 d2", "d1 400", RESUMABLE, "stop"),
        ("d1 d2 d3", "d1 dead, d2 dead", RESUMABLE, "retry stop"),
        ("d1 d2 d3", "d1 dead, d2 dead", RESUMABLE | {"began_at": -60}, "retry retry"),
        ("d1 d2", "d1 refused, d2 refused", {"max_retries": 0, "budget": 0}, "retry retry"),
        ("d1 d2", "d1 busy, d2 busy", {}, "retry stop"),
        ("d1 d2", "d1 400", {}, "stop"),
        ("d1 d2", "d1 late", {}, "stop"),
        ("d1", "d1 stuck", {}, "stop"),
        ("d1 d2 d3", "d1 stuck, d2 stuck", {"budget": 0}, "retry stop"),
        ("d1 d2", "d1 dropped", {"budget": 0}, "retry"),
        ("d1 d2 d3", "d1 dead, d2 dead", {"max_retries": 0, "budget": 0}, "retry stop"),
        ("e1 p1 d1", "e1 dead, p1 dead, d1 dead", {}, "retry retry retry"),
        ("e1 e2 e3 d1", "e1 dead, e2 dead", {"began_at": 0.5}, "retry retry"),
        ("e1 d1 d2", "d1 dead", EMBEDDINGS, "retry"),
        ("e1 e2 d1", "e1 refused", EMBEDDINGS, "forget"),
        (
            "d1 d2 d3",
            "d1 404, d2 busy, d3 404",
            {"max_retries": 0, "budget": 0},
            "retry retry stop",
        ),
        (NINE, ", ".join(f"d{n} 404" for n in range(8)), {}, "retry " * 7 + "stop"),
        ("e1 p1 d1", "e1 500, e1 500, p1 dropped, p1 500, d1 500", {}, "retry " * 4 + "retry"),
        ("e1 d1", "e1 500, e1 500, e1 500", {}, "retry retry stop"),
        ("e1 d1", "e1 500, e1 500, e1 500", {"began_at": 0.5}, "retry retry retry"),
        ("e1 d1", "e1 400", EMBEDDINGS, "stop"),
        ("e1 d1", "d1 400", EMBEDDINGS, "retry"),
        ("e1 d1", "d1 404", EMBEDDINGS, "stop"),
        ("e1 d1", "d1 400", EMBEDDINGS | {"is_format_fixed": True}, "stop"),
        ("e1 d1", "d1 400", {"formats": {"image": Format.RAW}}, "stop"),
        ("e1 d1", "d1 500, d1 500", EMBEDDINGS, "rename forget"),
        ("e1 d1 d2", "d1 500, d1 500, d2 500", EMBEDDINGS, "rename retry forget"),
        ("e1 d1", "d1 500", EMBEDDINGS | {"max_retries": 0}, "stop"),
        (
            "e1 d1",
            "d1 500, d1 500",
            EMBEDDINGS | {"max_retries": 0, "reused_encodings": True},
            "rename stop",
        ),
        ("e1 p1 d1", "p1 500", EMBEDDINGS, "rename"),
        ("e1 p1 d1", "d1 500", EMBEDDINGS, "retry"),
    ],
)
def test_what_follows_each_failure(layout, failures, facts, expected):
    assert " ".join(map(shown, play(Model(layout), failures, **facts))) == expected


@pytest.mark.parametrize(
    ("failures", "facts", "charges"),
    [
        ("d1 500, d2 500, d3 500", {}, [0, 1, 1]),
        ("d1 refused, d2 refused, d3 late", {}, [0, 0, 0]),
        ("d1 500, d1 500, d2 500", EMBEDDINGS, [0, 0, 1]),
    ],
)
def test_only_retries_that_fail_are_charged(failures, facts, charges):
    actions = play(Model("e1 d1 d2 d3"), failures, **facts)
    assert [action.charge for action in actions] == charges


@pytest.mark.parametrize(("kind", "is_kept"), [("refused", True), ("dropped", False)])
def test_a_hand_off_outlives_only_a_decoder_that_never_saw_it(kind, is_kept):
    (action,) = play(Model("p1 d1 d2"), f"d1 {kind}", has_handoff=True)
    assert action.history.has_handoff is is_kept


def test_the_client_gets_the_first_refusal_when_no_form_helps():
    model = Model("e1 d1")
    (first,) = play(model, "d1 400", **EMBEDDINGS)
    (last,) = play(model, "d1 400", first.history, formats={"image": Format.RAW})
    assert first.history.formats == {(model.d1, "image"): Format.BASE64}
    assert last.error is first.history.format_errors[model.d1]


def test_a_form_that_the_worker_has_taken_before_is_not_doubted():
    model = Model("e1 d1")
    model.d1.formats.accept("image", Format.JSON, 0, after_refusal=False)
    assert shown(*play(model, "d1 400", **EMBEDDINGS)) == "stop"


@pytest.mark.parametrize(
    ("failures", "served_by", "left", "expected"),
    [
        ("d1 500", "p1 d2", "p1 p2 d2 d3", "d1"),
        ("d1 late", "p1 d2", "p1 p2 d2 d3", ""),
        ("d1 500", "p2 d2", "p2 d2 d3", ""),
        ("d1 500", "p1 d1", "p1 p2 d1", ""),
        ("d1 500, d2 500", "p2 d3", "p2 d3", "p1"),
    ],
)
def test_who_is_blamed_once_the_request_has_succeeded(failures, served_by, left, expected):
    model = Model("p1 p2 d1 d2 d3")
    history = play(model, failures)[-1].history
    workers = {worker.stage: (worker, None) for worker in model.named(served_by)}
    assert " ".join(map(name_of, culprits(history, workers, model.named(left)))) == expected


def test_deciding_leaves_the_history_as_it_was():
    before = History(attempts=1, retries={"decode": 1}, repair=Repair.RENAMED)
    play(Model("e1 d1 d2"), "d1 500, d2 400, d2 500", before, **EMBEDDINGS)
    assert before == History(attempts=1, retries={"decode": 1}, repair=Repair.RENAMED)


def test_a_request_that_has_killed_two_workers_is_not_to_be_sent_again():
    assert play(Model("d1 d2 d3"), "d1 dead, d2 dead")[-1].error.is_final


def test_a_full_worker_outranks_a_404_from_another():
    assert play(Model("d1 d2"), "d1 busy, d2 404")[-1].error.status == 503


def test_a_pool_that_is_known_to_be_full_is_asked_twice_and_no_more():
    model = Model(NINE)
    for worker in model.fleet.decode.up:
        model.fleet.decode.refused(worker, EVERYTHING, Reason.BUSY, 0, 100)
    assert list(map(shown, play(model, "d1 busy, d2 busy"))) == ["retry", "stop"]


def test_a_worker_known_to_fail_needs_no_budget():
    model = Model("d1 d2")
    model.fleet.decode.failed_request(model.d1, 0)
    assert shown(*play(model, "d1 500", budget=0)) == "retry"
