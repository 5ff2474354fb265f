"""What the SGLang worker lets through to its engine, which sizes that disagree would kill."""

import random

import pytest
import torch

from epd_proxy.errors import ProxyError
from epd_proxy.workers.precomputed import Layout, take_precomputed
from tests.workers.rig import saved

LAYOUT = Layout({"image": 9, "video": 8}, merge=2, patch_width=6, embedding_width=5, context=64)
IDS = [1, 9, 9, 2]
SHORT = {"sampling_params": {"max_new_tokens": 8}}


def ones(*shape):
    return saved(torch.ones(shape))


ENTRY = {
    "format": "processor_output",
    "pixel_values": ones(8, 6),
    "image_grid_thw": [[1, 2, 4]],
    "hash": 7,
    "pad_value": 1_000_007,
    "offsets": [[1, 2]],
    "mrope_positions": [[0, 1, 1, 3]] * 3,
    "mrope_position_delta": 0,
}


def take(**changes):
    body = {"input_ids": IDS, "image_data": [ENTRY | changes], **SHORT}
    taken = take_precomputed(body, LAYOUT)
    assert body == {"input_ids": IDS, **SHORT}
    return taken["image_data"]


def test_the_callers_values_reach_the_engine():
    taken = take()
    assert taken.pop("pixel_values").shape == (8, 6)
    assert taken.pop("image_grid_thw").tolist() == ENTRY["image_grid_thw"]
    assert taken.items() <= {**ENTRY, "modality": "image"}.items()
    assert len(taken) == len(ENTRY) - 1


def test_an_embedding_gets_the_name_that_qwen_reads():
    given = {"format": "precomputed_embedding", "pixel_values": None, "pad_value": None}
    taken = take(**given, feature=ones(2, 5), offsets=None)
    assert (taken["precomputed_embeddings"].shape, taken["offsets"]) == ((2, 5), [[1, 2]])


@pytest.mark.parametrize(
    ("changes", "field"),
    [
        ({"pixel_values": ones(4, 6)}, "pixel_values"),
        ({"pixel_values": "AAAA"}, "pixel_values"),
        ({"image_grid_thw": [[1, 1, 8]]}, "image_grid_thw"),
        ({"offsets": [[1, 1], [2, 2]]}, "offsets"),
        ({"mrope_position_delta": 53}, "mrope_positions"),
        ({"other": 1}, "other"),
    ],
)
def test_what_does_not_fit_is_named(changes, field):
    with pytest.raises(ProxyError) as caught:
        take(**changes)
    assert (caught.value.status, caught.value.param) == (400, f"image_data.{field}")


def test_a_video_cannot_take_a_pictures_tokens():
    video = {"format": "processor_output", "pixel_values_videos": ones(8, 6), "offsets": [[1, 2]]}
    body = {
        "input_ids": IDS,
        "image_data": ENTRY,
        "video_data": video | {"video_grid_thw": [[1, 2, 4]]},
    }
    with pytest.raises(ProxyError, match="overlap"):
        take_precomputed(body, LAYOUT)


def test_an_embedding_cannot_stand_beside_pixels():
    video = {"format": "precomputed_embedding", "feature": ones(2, 5)}
    body = {
        "input_ids": [9, 9, 8, 8],
        "image_data": {key: ENTRY[key] for key in ("format", "pixel_values", "image_grid_thw")},
        "video_data": video | {"video_grid_thw": [[1, 2, 4]]},
    }
    with pytest.raises(ProxyError, match="must be an embedding exactly if"):
        take_precomputed(body, LAYOUT)


def test_any_values_give_a_400_or_sizes_that_agree():
    def junk(dice, depth=0):
        if depth < 3 and dice.random() < 0.6:
            return [junk(dice, depth + 1) for _ in range(dice.randint(0, 3))]
        return dice.choice([None, True, -1, 0, 1, 2, 4, 2**70, 0.5, "", "a", {}, ones(2)])

    for seed in range(1500):
        dice = random.Random(seed)
        keys = dice.sample([*ENTRY, "feature", "modality", "second_per_grid_ts"], 2)
        try:
            taken = take(**{key: junk(dice) for key in keys[: seed % 2 + 1]})
        except ProxyError as error:
            status = error.status
        else:
            status, tokens = 400, sum(end - start + 1 for start, end in taken["offsets"])
            assert len(taken["pixel_values"]) == taken["image_grid_thw"].prod(1).sum() == 4 * tokens
        assert status == 400, seed
