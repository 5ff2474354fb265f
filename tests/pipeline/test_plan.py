"""`plan`, with no socket, event loop or clock."""

import pytest

from epd_proxy.fleet.failures import NoWorkerError
from epd_proxy.fleet.work.rank import Work
from epd_proxy.pipeline.history import FIRST_ATTEMPT, History, Repair
from epd_proxy.pipeline.plan import best_formats, plan, plan_decoder
from epd_proxy.wire.rewrite import Format
from tests.pipeline.fleets import Model, name_of
from tests.support import CHAT, chat, image, video

TEXT, PICTURE = chat(), chat(image())
RESPONSE = {"input": [{"role": "user", "content": [image()]}]}


def shown(model, body, history=FIRST_ATTEMPT, now=0, path=CHAT):
    """Every choice of one attempt, in the order in which the driver asks for them."""
    request = model.request(body, path)
    scene, demand = (request, model.fleet, history), model.demand(request)
    if history.has_handoff:
        return name_of(plan_decoder(*scene, now, demand).worker)
    made = first = plan(*scene, now, demand, request.media)
    if made.consumer is None:
        made = plan(*scene, now, demand, None)
    workers = [made.consumer.worker]
    if workers[0].stage == "prefill":
        workers.append(plan_decoder(*scene, now, demand).worker)
    each = [best_formats(*scene, worker, now).values() for worker in workers]
    formats = [max(both).name.lower() for both in zip(*each, strict=True) if first.encodes]
    bypasses = [f"{stage}:{why}" for stage, why in made.bypassed.items()]
    holds = ["hold"] if model.fleet.may_hold and (first.wait or made.wait) else []
    return " ".join([*formats, *map(name_of, workers), *bypasses, *holds])


@pytest.mark.parametrize(
    ("layout", "settings", "body", "path", "expected"),
    [
        ("d1", {}, TEXT, CHAT, "d1"),
        ("d1", {}, PICTURE, CHAT, "d1"),
        ("e1 d1", {}, TEXT, CHAT, "d1"),
        ("e1 d1", {}, PICTURE, CHAT, "json d1"),
        ("e1 d1", {}, chat(image(), video()), CHAT, "json json d1"),
        ("e1 d1", {}, chat(image(), n=2), CHAT, "json d1"),
        ("e1 d1", {"metadata_format": "base64"}, PICTURE, CHAT, "base64 d1"),
        ("e1 d1", {}, RESPONSE, "/v1/responses", "raw d1"),
        ("e1 p1 d1", {}, TEXT, CHAT, "p1 d1"),
        ("e1 p1 d1", {}, PICTURE, CHAT, "json p1 d1"),
        ("e1 p1 d1", {}, chat(image(), n=2), CHAT, "d1"),
        ("e1 p1 d1", {}, chat(prompt_logprobs=1), CHAT, "d1"),
        ("e1 p1 d1", {}, chat(image(), echo=True), CHAT, "d1"),
        ("e1 p1 d1", {}, chat(image(), skip_reading_prefix_cache=True), CHAT, "d1"),
        ("e1 p1 d1", {}, chat(prompt_logprob_token_ids=[1]), CHAT, "d1"),
        ("e1 p1 d1", {}, {"prompt": "a", "echo": True}, "/v1/completions", "p1 d1"),
        ("e1 p1 d1", {}, RESPONSE | {"background": True}, "/v1/responses", "d1"),
        ("e1 p1 d1", {}, RESPONSE | {"previous_response_id": "a"}, "/v1/responses", "d1"),
        ("e1 p1 d1", {}, RESPONSE | {"tools": [{"type": "mcp"}]}, "/v1/responses", "d1"),
        ("e1 p1 d1", {}, PICTURE, "/tokenize", "d1"),
        ("p1 d1", {"engine": "sglang"}, chat(n=2), CHAT, "p1 d1"),
    ],
)
def test_the_first_attempt(layout, settings, body, path, expected):
    model = Model(layout, **settings)
    assert shown(model, body, path=path) == expected


@pytest.mark.parametrize(
    ("history", "expected"),
    [
        (lambda m: {"failed": m.named("p1 d1")}, "json p2 d2"),
        (lambda m: {"excluded": m.named("p2 d2")}, "json p1 d1"),
        (lambda m: {"failed": m.named("p1 d1"), "excluded": m.named("p2 d2")}, "json p1 d1"),
        (lambda m: {"kept": {"prefill": (m.p1, None), "decode": (m.d2, None)}}, "json p1 d2"),
        (lambda m: {"kept": {"prefill": (m.p2, None), "decode": (m.d1, None)}}, "json p2 d1"),
        (lambda m: {"kept": {"decode": (m.d1, None)}, "failed": m.named("p1 d1")}, "json p2 d2"),
        (lambda m: {"has_handoff": True, "excluded": m.named("d1")}, "d2"),
        (lambda m: {"failed": m.named("p1 d1"), "repair": Repair.RAW}, "p2 d2"),
        (
            lambda m: {"failed": m.named("p1 d1"), "formats": {(m.d2, "image"): Format.BASE64}},
            "base64 p2 d2",
        ),
        (
            lambda m: {"failed": m.named("p1 d1"), "formats": {(m.d1, "image"): Format.RAW}},
            "json p2 d2",
        ),
    ],
)
def test_later_attempts(history, expected):
    model = Model("e1 p1 p2 d1 d2")
    assert shown(model, PICTURE, History(attempts=1, **history(model))) == expected


@pytest.mark.parametrize(("now", "expected"), [(599, "raw d1"), (601, "json d1")])
def test_a_form_that_a_worker_needed_is_remembered_for_ten_minutes(now, expected):
    model = Model("e1 d1")
    model.d1.formats.accept("image", Format.RAW, 0, after_refusal=True)
    assert shown(model, PICTURE, now=now) == expected


@pytest.mark.parametrize("stage", ["prefill", "decode"])
def test_a_stage_with_no_worker_left_is_named(stage):
    model = Model("p1 d1")
    history = History(attempts=1, excluded=model.named(f"{stage[0]}1"))
    with pytest.raises(NoWorkerError, match=stage):
        plan(model.request(TEXT), model.fleet, history, 0)


@pytest.mark.parametrize("policy", ["least_work", "affinity", "least_loaded", "round_robin"])
def test_planning_changes_nothing(policy):
    model = Model("e1 p1 p2 d1 d2 d3", decode={"policy": policy})
    plans = [shown(model, PICTURE) for _ in range(5)]
    assert plans == plans[:1] * 5


PAGE = "word " * 4000
ABOUT_THE_PAGE, AGAIN = chat(text=PAGE + "Why?"), chat(text=PAGE + "How?")
SCAN = chat(image(1, 1024))
AUTO = {"bypass": "auto"}


def load(model, state):
    """`state` is like "d1:page d2:9000". A number is the tokens of a prompt that waits there."""
    for name, _, what in (each.partition(":") for each in state.split()):
        worker = getattr(model, name)
        if what in ("page", "scan"):
            model.serve(worker, {"page": ABOUT_THE_PAGE, "scan": SCAN}[what])
        elif what == "slow":
            worker.ranks[0].set_lag(2)
        elif what.startswith("others"):
            worker.ranks[0].foreign = int(what.removeprefix("others"))
        elif what.isdigit():
            Work(worker.ranks[0], model.fleet.pools[worker.stage].rates, int(what), 0, 0)
        else:
            worker.proved_unable(what, 0)
    return model


@pytest.mark.parametrize(
    ("state", "body", "expected"),
    [
        ("d1:page", AGAIN, "d1"),
        ("d2:page", AGAIN, "d2"),
        ("d2:scan", chat(image(1, 1024), text="And?"), "d2"),
        ("d2:page d2:5000", AGAIN, "d2"),
        ("d2:page d2:100000", AGAIN, "d1"),
        ("d2:page d2:others200", AGAIN, "d1"),
        ("d1:5000", AGAIN, "d2"),
        ("d2:5000", AGAIN, "d1"),
        ("d1:others5", TEXT, "d2"),
        ("d2:others5", TEXT, "d1"),
        ("d1:slow d2:5000", AGAIN, "d2"),
    ],
)
def test_least_work(state, body, expected):
    assert shown(load(Model("d1 d2"), state), body) == expected


@pytest.mark.parametrize("size", [4, 40])
def test_processes_agree_on_a_new_prompt_and_spread_different_ones(size):
    layout = " ".join(f"d{number}" for number in range(size))
    one, other = Model(layout), Model(layout)
    other.fleet.decode.turn = 7
    chosen = [[shown(model, chat(text=f"{n}?")) for n in range(60)] for model in (one, other)]
    assert chosen[0] == chosen[1]
    assert len(set(chosen[0])) > size * 0.6


def test_a_large_pool_finds_the_one_worker_that_has_the_prompt():
    layout = " ".join(f"d{number}" for number in range(100))
    assert [shown(load(Model(layout), f"d{n}:page"), AGAIN) for n in (3, 71)] == ["d3", "d71"]


def test_a_restart_empties_the_index():
    model = load(Model("d1 d2"), "d1:page d1:5000")
    model.d1.assume_restarted()
    assert shown(model, AGAIN) == "d2"


@pytest.mark.parametrize(
    ("layout", "state", "body", "expected"),
    [
        ("e1 d1", "", SCAN, "json d1"),
        ("e1 d1", "e1:50000", SCAN, "d1 encode:backlog"),
        ("e1 e2 d1", "e1:50000", SCAN, "json d1"),
        ("e1 d1", "e1:50000 d1:50000", SCAN, "json d1"),
        ("e1 d1", "e1:50000 d1:encode", SCAN, "json d1"),
        ("e1 d1 d2", "e1:50000 d1:encode", SCAN, "d2 encode:backlog"),
        ("e1 d1", "d1:scan", SCAN, "d1 encode:cached"),
        ("p1 d1", "", AGAIN, "p1 d1"),
        ("p1 d1", "p1:50000", AGAIN, "d1 prefill:backlog"),
        ("p1 d1", "p1:50000 d1:50000", AGAIN, "p1 d1"),
        ("p1 d1", "p1:50000 d1:prefill", AGAIN, "p1 d1"),
        ("p1 d1 d2", "d2:page", AGAIN, "d2 prefill:cached"),
        ("e1 p1 d1", "p1:50000", SCAN, "json d1 prefill:backlog"),
        ("e1 p1 d1", "p1:50000 d1:embeddings", SCAN, "json p1 d1"),
        ("e1 p1 d1", "e1:50000", SCAN, "p1 d1 encode:backlog"),
        ("e1 p1 d1", "e1:50000 p1:50000", SCAN, "d1 prefill:backlog encode:backlog"),
    ],
)
def test_bypass(layout, state, body, expected):
    pools = {stage: AUTO for stage in ("encode", "prefill") if stage[0] in layout}
    model = load(Model(layout, **pools), state)
    assert shown(model, body) == expected
    assert ":" not in shown(model, body, History(attempts=1))


def test_no_stage_is_bypassed_unless_that_is_allowed():
    model = load(Model("e1 p1 d1", objective={"tpot": 1}), "e1:50000 p1:50000 d1:scan")
    assert ":" not in shown(model, SCAN)


@pytest.mark.parametrize(
    ("layout", "state", "ttft", "expected"),
    [
        ("d1", "", 1, "d1"),
        ("d1", "d1:50000", 1, "d1 hold"),
        ("d1 d2", "d1:50000", 1, "d2"),
        ("d1 d2", "d1:50000 d2:90000", None, "d1"),
        ("e1 d1", "e1:50000", 1, "json d1 hold"),
        ("p1 d1", "p1:50000", 1, "p1 d1 hold"),
    ],
)
def test_with_an_objective_a_request_waits_for_room(layout, state, ttft, expected):
    assert shown(load(Model(layout, objective={"ttft": ttft}), state), SCAN) == expected


def test_a_request_is_not_held_for_long_beside_an_idle_engine():
    model = load(Model("d1 d2", objective={"ttft": 1}), "d1:page d1:others1")
    Work(rank := model.d1.ranks[0], model.fleet.decode.rates, 0, 0, 0).answered(0.1)
    rank.most_open = 1
    assert [shown(model, AGAIN, now=now) for now in (0.2, 20)] == ["d1 hold", "d2"]


def test_with_replicas_the_only_holder_of_a_system_prompt_does_not_get_everything():
    def asked(seed):
        return {
            "messages": [
                {"role": "system", "content": "x" * 300},
                *chat(image(seed, 1024))["messages"],
            ]
        }

    model = Model("d1 d2")
    model.serve(model.d1, asked(0))
    model.fleet.decode.rates.others = 1
    assert shown(load(model, "d1:2000"), asked(1)) == "d2"


@pytest.mark.parametrize(("tpot", "expected"), [(None, "d1"), (0.1, "d1 hold")])
def test_only_an_objective_for_the_pace_holds_prompts_back_for_streams(tpot, expected):
    model = load(Model("d1", objective={"ttft": 1, "tpot": tpot}), "d1:10")
    model.d1.ranks[0].paced_until = 10
    assert shown(model, SCAN) == expected
