"""`plan`, with no socket, event loop or clock."""

import pytest

from epd_proxy.fleet.failures import NoWorkerError
from epd_proxy.pipeline.history import History, Repair
from epd_proxy.pipeline.plan import plan
from epd_proxy.wire.rewrite import Format
from tests.pipeline.fleets import Model, name_of
from tests.support import CHAT, chat, image, video

TEXT, PICTURE = chat(), chat(image())
RESPONSE = {"input": [{"role": "user", "content": [image()]}]}


def shown(made):
    formats = [form.name.lower() for form in (made.formats or {}).values()]
    workers = [name_of(choice[0]) for choice in (made.prefiller, made.decoder) if choice]
    return " ".join([*formats, *workers])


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
        ("e1 p1 d1", {}, PICTURE, "/tokenize", "d1"),
        ("p1 d1", {"engine": "sglang"}, chat(n=2), CHAT, "p1 d1"),
    ],
)
def test_the_first_attempt(layout, settings, body, path, expected):
    model = Model(layout, **settings)
    assert shown(plan(model.request(body, path), model.fleet, History(), 0)) == expected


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
    made = plan(model.request(PICTURE), model.fleet, History(attempts=1, **history(model)), 0)
    assert shown(made) == expected


@pytest.mark.parametrize(("now", "expected"), [(599, "raw d1"), (601, "json d1")])
def test_a_form_that_a_worker_needed_is_remembered_for_ten_minutes(now, expected):
    model = Model("e1 d1")
    model.d1.formats.accept("image", Format.RAW, 0, after_refusal=True)
    assert shown(plan(model.request(PICTURE), model.fleet, History(), now)) == expected


@pytest.mark.parametrize("stage", ["prefill", "decode"])
def test_a_stage_with_no_worker_left_is_named(stage):
    model = Model("p1 d1")
    history = History(attempts=1, excluded=model.named(f"{stage[0]}1"))
    with pytest.raises(NoWorkerError, match=stage):
        plan(model.request(TEXT), model.fleet, history, 0)


@pytest.mark.parametrize("policy", ["affinity", "least_loaded", "round_robin"])
def test_planning_changes_nothing(policy):
    model = Model("e1 p1 p2 d1 d2 d3", decode={"policy": policy})
    plans = [plan(model.request(PICTURE), model.fleet, History(), 0) for _ in range(5)]
    assert plans == plans[:1] * 5
