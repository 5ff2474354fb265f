import base64
import io
import json
import wave

import pytest
from PIL import Image

from epd_proxy.commands.traffic_flags import workload_of
from epd_proxy.loadgen.client import serialise
from epd_proxy.loadgen.media import SyntheticMedia
from epd_proxy.loadgen.tokens import TokenCounts, measure_counts


def bodies(workload, run="a"):
    return [json.loads(serialise(t.body)) for c in workload.conversations("m", run) for t in c]


def files(url):
    return [base64.b64decode(data, validate=True) for data in url.split(",")[1:]]


def urls(workload, run="a"):
    """The picture URLs of each request."""
    return [
        [p["image_url"]["url"] for m in body["messages"][::2] for p in m["content"][:-1]]
        for body in bodies(workload, run)
    ]


@pytest.mark.parametrize("size", [(1, 1), (33, 7), (640, 480)])
def test_pictures_decode_and_differ_in_their_pixels(size):
    pixels = set()
    for (url,) in urls(workload_of(requests=3, image_size=size)):
        data = base64.b64decode(url.removeprefix("data:image/png;base64,"), validate=True)
        Image.open(io.BytesIO(data)).verify()
        image = Image.open(io.BytesIO(data)).convert("RGB")
        assert image.size == size
        pixels.add(image.tobytes())
    assert len(pixels) == 3


def test_a_seed_fixes_the_workload_and_runs_share_only_its_shape():
    workload = workload_of(seed=1, requests=400, image_size=(4, 4), repeat_share=0.75)
    first, again, other = ([url for (url,) in urls(workload, run)] for run in "aab")
    assert first == again
    assert not set(first) & set(other)
    assert list(map(first.index, first)) == list(map(other.index, other))
    assert 80 < len(set(first)) < 120


def test_each_turn_resends_the_earlier_pictures():
    sent = urls(workload_of(requests=4, turns=3, images=2, image_size=(4, 4)))
    assert list(map(len, sent)) == [2, 4, 6, 2]
    assert sent[2][:4] == sent[1]


def test_extra_fields_keep_every_digit():
    [body] = bodies(workload_of(requests=1, extra_body={"seed": 2**70 + 1}))
    assert body["seed"] == 2**70 + 1


def test_the_rate_counts_requests_not_conversations():
    arrivals = workload_of(requests=4001, turns=4).arrivals(100, 0)
    assert len(arrivals) == 1001
    assert arrivals[-1] == pytest.approx(40, rel=0.1)


def test_prompt_lengths_and_shared_prefixes():
    shape = {"prompt_tokens": (20, 60), "prefix_tokens": 100, "prefixes": 3}
    workload = workload_of(requests=60, images=0, counts=TokenCounts(per_word=2), **shape)
    systems, questions = zip(*(body["messages"] for body in bodies(workload)), strict=True)
    prefixes = {message["content"] for message in systems}
    assert [len(text.split()) for text in prefixes] == [50] * 3
    assert bodies(workload, "b")[0]["messages"][0]["content"] not in prefixes
    lengths = {len(message["content"][0]["text"].split()) for message in questions}
    assert len(lengths) > 10
    assert lengths <= set(range(10, 31))


def test_videos_decode_and_repeat():
    shape = {"videos": 1, "video_frames": 3, "image_size": (70, 44), "repeat_share": 0.5}
    parts = [
        b["messages"][0]["content"][0] for b in bodies(workload_of(requests=20, images=0, **shape))
    ]
    videos = {part["video_url"]["url"] for part in parts}
    frames = [Image.open(io.BytesIO(data)) for url in videos for data in files(url)]
    assert 4 < len(videos) < 16
    assert {(frame.format, frame.size) for frame in frames} == {("JPEG", (70, 44))}
    assert len({frame.tobytes() for frame in frames}) == 3 * len(videos)


@pytest.mark.parametrize(
    ("modality", "pixels", "size", "count"),
    [("image", 300**2, 5000, 1), ("image", 999**2, 900_001, 1), ("video", 4 * 448**2, 80_000, 4)],
)
def test_synthetic_media_has_the_recorded_size(modality, pixels, size, count):
    frames = files(json.loads(serialise(SyntheticMedia("k", modality, pixels, size).url("salt"))))
    decoded = [Image.open(io.BytesIO(data)).tobytes() for data in frames]
    assert (len(frames), sum(map(len, frames)), sum(map(len, decoded))) == (count, size, pixels)


def test_a_synthetic_sound():
    (data,) = files(json.loads(serialise(SyntheticMedia("k", "audio", 0, 32_001).url("salt"))))
    with wave.open(io.BytesIO(data)) as sound:
        assert sound.getnframes() == sound.getframerate()


async def test_a_few_probes_learn_how_a_server_counts():
    asked = []

    async def count(text, item):
        asked.append(item)
        return 9 + 2 * len(text.split()) + (min(item.pixels, 600_000) // 1000 if item else 0)

    media = [SyntheticMedia(str(n), "image", n * 10_000, 0) for n in range(10, 111)]
    counts = await measure_counts(count, media)
    assert (len(asked), counts.per_word, counts.template) == (8, 2, 9)
    assert [counts.of(media[n]) for n in (0, 25, 90)] == [100, 350, 600]
