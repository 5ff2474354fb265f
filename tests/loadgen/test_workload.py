import base64
import io
import json

import pytest
from PIL import Image

from epd_proxy.loadgen.workload import Workload, serialise


def urls(workload, run="a"):
    """The picture URLs of each request."""
    bodies = [json.loads(serialise(b)) for c in workload.conversations("m", run) for b in c]
    return [
        [p["image_url"]["url"] for m in body["messages"][::2] for p in m["content"][:-1]]
        for body in bodies
    ]


@pytest.mark.parametrize("size", [(1, 1), (33, 7), (640, 480)])
def test_pictures_decode_and_differ_in_their_pixels(size):
    pixels = set()
    for (url,) in urls(Workload(requests=3, image_size=size)):
        data = base64.b64decode(url.removeprefix("data:image/png;base64,"), validate=True)
        Image.open(io.BytesIO(data)).verify()
        image = Image.open(io.BytesIO(data)).convert("RGB")
        assert image.size == size
        pixels.add(image.tobytes())
    assert len(pixels) == 3


def test_a_seed_fixes_the_workload_and_runs_share_only_its_shape():
    workload = Workload(seed=1, requests=400, image_size=(4, 4), repeat_share=0.75)
    first, again, other = ([url for (url,) in urls(workload, run)] for run in "aab")
    assert first == again
    assert not set(first) & set(other)
    assert list(map(first.index, first)) == list(map(other.index, other))
    assert 80 < len(set(first)) < 120


def test_each_turn_resends_the_earlier_pictures():
    sent = urls(Workload(requests=4, turns=3, images=2, image_size=(4, 4)))
    assert list(map(len, sent)) == [2, 4, 6, 2]
    assert sent[2][:4] == sent[1]


def test_extra_fields_keep_every_digit():
    [[body]] = Workload(requests=1, extra_body={"seed": 2**70 + 1}).conversations("m", "a")
    assert json.loads(serialise(body))["seed"] == 2**70 + 1


def test_the_rate_counts_requests_not_conversations():
    arrivals = Workload(requests=4001, turns=4).arrivals(100, 0)
    assert len(arrivals) == 1001
    assert arrivals[-1] == pytest.approx(40, rel=0.1)
