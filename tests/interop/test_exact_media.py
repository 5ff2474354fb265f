"""Clips of many lengths, rates and options. A wrong position often keeps the text, so log
probabilities are compared. Each case in `wire/exact_metadata.py` rests on these."""

import pytest

from tests.interop import parts
from tests.interop.parts import frames_url, image, mp4, mp4_with_sound, sound, video
from tests.interop.rig import KIND, ask, only, user
from tests.recording import recording

pytestmark = only("qwen3", "qwen2.5", "audio", "pruning", "sound")
HAS_PICTURES, HAS_SOUND = KIND != "sound", KIND in ("audio", "sound")
IS_PRUNED = KIND == "pruning"


def text(words):
    return {"type": "text", "text": words}


def processor(**options):
    return {"mm_processor_kwargs": options}


def loader(**options):
    return {"media_io_kwargs": {"video": options}}


def frames(count):
    return lambda: [video(frames_url(count))]


def case(name, make, options=None, *, when=HAS_PICTURES, thorough=True):
    marks = [pytest.mark.skipif(not when, reason="the model lacks this modality")]
    return pytest.param(
        make, options or {}, id=name, marks=marks + [pytest.mark.thorough] * thorough
    )


TRACK = processor(use_audio_in_video=True)
SLOW_TRACK = processor(use_audio_in_video=True, fps=1) | loader(fps=1)
CASES = [
    *(case(f"{count} frames", frames(count), thorough=count != 8) for count in (2, 5, 8, 11)),
    *(case(f"{fps} frames a second", frames(8), loader(fps=fps)) for fps in (0.5, 3, 29.97)),
    case("fewer frames", frames(12), loader(num_frames=4)),
    case("a file", lambda: [mp4()]),
    case("a file, sampled by the loader", lambda: [mp4()], loader(fps=1)),
    case("resampled", frames(12), processor(do_sample_frames=True, fps=0.5), when=not HAS_SOUND),
    case("a rate for the processor", frames(8), processor(fps=5)),
    case("a picture after a video", lambda: [video(), image()], thorough=False),
    case("a smaller picture", lambda: [image()], processor(min_pixels=1024, max_pixels=4096)),
    case("a larger picture", lambda: [image()], processor(min_pixels=32768, max_pixels=65536)),
    *(case(f"{s} s of sound", lambda s=s: [sound(s)], when=HAS_SOUND) for s in (0.13, 1, 2.71)),
    case("two sounds", lambda: [sound(1), parts.sound_url()], when=HAS_SOUND),
    case("a sound track", lambda: [mp4_with_sound()], TRACK, when=KIND == "audio"),
    case("a slow track", lambda: [mp4_with_sound()], SLOW_TRACK, when=KIND == "audio"),
    case("a track that is not asked for", lambda: [mp4_with_sound()], when=KIND == "audio"),
]


@pytest.mark.parametrize(("make", "options"), CASES)
async def test_the_answer_is_the_plain_servers(proxy, plain, make, options):
    # With pruning, vLLM's engine dies of a video that stands too near the prompt's start.
    messages = user(text("Please look closely at this."), *make(), text("." * 130 * IS_PRUNED))
    assert await ask(proxy, messages, **options) == await ask(plain, messages, **options)


@only("qwen3", "qwen2.5", "audio", "pruning")
async def test_a_picture_goes_as_a_flat_array(proxy, pools):
    if IS_PRUNED and "prefill" in pools:
        pytest.skip("the decoder does it all")
    with recording() as hops:
        await ask(proxy, user(image()))
    sent = hops[-1]["request"]["body"]["messages"][0]["content"][0]["image_embeds"]
    assert [*map(type, sent["image_grid_thw"])] == [int] * 3
