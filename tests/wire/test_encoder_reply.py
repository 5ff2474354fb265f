import base64
import io
import json
import random

import pytest
import torch

from epd_proxy.wire.encoder import UnreadableReplyError, read_reply
from epd_proxy.wire.tensors import Array


def reply(entries):
    return json.dumps({"ec_transfer_params": entries}).encode()


def entry(*indices, **fields):
    return {"item_indices": list(indices), "metadata": {"grid": [1, 2, 2]}, **fields}


def identifiers(encodings):
    return [[feature.identifier for feature in encoding.features] for encoding in encodings]


@pytest.mark.parametrize(
    ("entries", "uuids", "expected"),
    [
        ({"y": entry(1), "x": entry(0, 2)}, "abc", [["x"], ["y"], ["x"]]),
        ({"uuid:a": entry()}, "a", [[]]),
        ({"other": entry()}, "ab", [[], []]),
        (None, "a", [[]]),
    ],
)
def test_entries_are_matched_to_items(entries, uuids, expected):
    assert identifiers(read_reply(reply(entries), "image", uuids)) == expected


@pytest.mark.parametrize("indices", [[2], [-1], [True], ["0"], [0.0], [0, 0], "0"])
def test_impossible_positions_are_refused(indices):
    with pytest.raises(UnreadableReplyError):
        read_reply(reply({"x": {"item_indices": indices}}), "image", "ab")


def test_a_video_and_its_track_are_told_apart_by_modality():
    entries = {"a": entry(0, modality="audio"), "v": entry(1, modality="video")}
    (encoding,) = read_reply(reply(entries), "video", "u")
    assert [(f.identifier, f.position) for f in encoding.features] == [("v", 1), ("a", 0)]


@pytest.mark.parametrize(
    "value",
    [["1"], [True], [1, None], [float("nan")], [1e999], [2**63], [], [[1], [2, 3]], {"a": 1}, "x"],
)
def test_metadata_that_is_not_numbers_is_dropped_whole(value):
    entries = {"x": entry(0, metadata={"image_grid_thw": value})}
    (feature,) = read_reply(reply(entries), "image", "a")[0].features
    assert feature.metadata == {}
    assert feature.entry["metadata"] == {}


GRID = [2, 4, 4]


@pytest.mark.parametrize(
    ("modality", "metadata", "is_used"),
    [
        ("image", {"image_grid_thw": GRID}, True),
        ("image", {"image_grid_thw": [1.0, 4, 4]}, False),
        ("image", {"image_grid_thw": [4, 4]}, False),
        ("image", {"image_grid_thw": [1, 0, 4]}, False),
        ("image", {"image_grid_thw": GRID, "crops": [2]}, False),
        ("image", {"image_sizes": [64, 64]}, False),
        ("video", {"video_grid_thw": GRID}, False),
        ("video", {"video_grid_thw": GRID, "timestamps": [0.5, 2]}, True),
        ("video", {"video_grid_thw": GRID, "timestamps": [0.5]}, False),
        ("video", {"video_grid_thw": GRID, "second_per_grid_ts": [0.5]}, True),
        ("video", {"image_grid_thw": GRID}, False),
        ("audio", {"audio_feature_lengths": [100]}, True),
        ("audio", {"audio_num_tokens": [25]}, True),
        ("audio", {"audio_num_tokens": [0]}, False),
    ],
)
def test_metadata_is_used_only_where_it_says_all(modality, metadata, is_used):
    (feature,) = read_reply(reply({"x": entry(0, metadata=metadata)}), modality, "a")[0].features
    assert feature.metadata == (metadata if is_used else {})


def test_any_reply_is_read_or_refused():
    rng = random.Random(0)
    values = [None, 0, 1, "x", [], [0], [1], [[0]], {}, {"k": [1]}, {"k": [[]]}, "audio", 1.5]
    for _ in range(3000):
        fields = ["item_indices", "metadata", "modality", "peer_host"]
        entries = {
            key: rng.choice([{name: rng.choice(values) for name in fields}, rng.choice(values)])
            for key in rng.sample("abxy", rng.randrange(4))
        }
        modality, uuids = rng.choice([("image", "ab"), ("video", "a")])
        try:
            assert len(read_reply(reply(entries), modality, uuids)) == len(uuids)
        except UnreadableReplyError:
            continue


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ([1, 32, 2**62], torch.tensor([1, 32, 2**62])),
        ([2.0, 1], torch.tensor([2.0, 1.0], dtype=torch.float64)),
        (list(range(70_000)), torch.arange(70_000)),
    ],
    ids=["ints", "floats", "long"],
)
def test_torch_reads_our_base64(value, expected):
    saved = base64.b64decode(Array(value, (len(value),)).base64(), validate=True)
    tensor = torch.load(io.BytesIO(saved), weights_only=True)
    assert tensor.dtype == expected.dtype
    assert torch.equal(tensor, expected)
