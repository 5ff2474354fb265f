"""The workers and stages that a request may use, with no socket, event loop or clock."""

import pytest

from epd_proxy.fleet.failures import NoWorkerError
from epd_proxy.pipeline.history import History, Repair
from epd_proxy.wire.rewrite import Format
from tests.pipeline.fleets import AGAIN, SCAN, Model, load, shown
from tests.support import CHAT, chat, image, video

TEXT, PICTURE = chat(), chat(image())
RESPONSE = {"input": [{"role": "user", "content": [image()]}]}
AUTO = {"bypass": "auto"}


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
        model.job(TEXT, history=history).options(0)


@pytest.mark.parametrize("policy", ["least_work", "affinity", "least_loaded", "round_robin"])
def test_planning_changes_nothing(policy):
    model = Model("e1 p1 p2 d1 d2 d3", decode={"policy": policy})
    plans = [shown(model, PICTURE) for _ in range(5)]
    assert plans == plans[:1] * 5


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
