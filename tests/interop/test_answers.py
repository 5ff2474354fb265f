"""Through the proxy, disaggregated workers answer as one plain server does."""

import asyncio

import openai
import pytest
from aiohttp import web

from tests.interop.parts import frames_url, image, mp4, photograph, picture, picture_url, video
from tests.interop.rig import FORMATS, MODEL, ask, ask_all, only, serving, user

every_format = pytest.mark.parametrize("metadata_format", FORMATS)
python_frontend = only("qwen3", "smolvlm")
qwen3 = only("qwen3")


def case(name, make, *marks):
    return pytest.param(make, id=name, marks=marks)


async def agreed(proxy, plain, messages, **options):
    answer = await ask(proxy, messages, **options)
    assert answer == await ask(plain, messages, **options)
    return answer


@every_format
@pytest.mark.parametrize(
    "parts",
    [
        case("photograph", lambda: [photograph()]),
        case("two images", lambda: [image(), image(picture_url((160, 64)))]),
        case("repeated image", lambda: [image()] * 2),
        case(
            "five images with repeats",
            lambda: [a := image(), b := image(picture_url((64, 160))), a, image(), b],
            only("qwen3", "rust"),
        ),
        case("video frames", lambda: [video()], qwen3),
        case("mp4", lambda: [mp4()], qwen3),
        case("video between images", lambda: [image(), video(), image()], qwen3),
    ],
)
async def test_media(proxy, plain, parts):
    await agreed(proxy, plain, user(*parts()))


@every_format
async def test_each_picture_gets_its_own_answer(proxy, plain):
    first, second = user(image()), user(image())
    answer = await agreed(proxy, plain, first)
    assert await agreed(proxy, plain, second) != answer
    assert await ask(proxy, first) == answer


@every_format
async def test_streaming(proxy, plain):
    await agreed(proxy, plain, user(image()), stream=True)


@pytest.mark.parametrize("stream", [False, True])
async def test_text_alone(proxy, plain, stream):
    await agreed(proxy, plain, [{"role": "user", "content": "Hello"}], stream=stream)


async def test_concurrent_users(proxy, plain):
    await asyncio.gather(*(agreed(proxy, plain, user(image())) for _ in range(4)))


@qwen3
@every_format
@pytest.mark.parametrize(
    ("part", "options"),
    [
        (lambda: image(picture_url((224, 224))), {"mm_processor_kwargs": {"max_pixels": 7056}}),
        (video, {"media_io_kwargs": {"video": {"num_frames": 4}}}),
        (video, {"mm_processor_kwargs": {"do_sample_frames": True, "fps": [0.5]}}),
    ],
    ids=["processor", "media io", "per-video list"],
)
async def test_options_change_the_answer(proxy, plain, part, options):
    messages = user(part())
    assert await agreed(proxy, plain, messages, **options) != await agreed(proxy, plain, messages)


@qwen3
@every_format
@pytest.mark.parametrize("repeated", [False, True])
async def test_two_videos_take_their_own_options(proxy, plain, repeated):
    first = video()
    messages = user(first, first if repeated else video())
    options = {"mm_processor_kwargs": {"do_sample_frames": True, "fps": [0.5, 1]}}
    try:
        expected = await ask(plain, messages, **options)
    except openai.BadRequestError as error:
        if "At most 1 video" in error.message:
            pytest.skip("the workers take one video in a prompt")
        raise
    assert await ask(proxy, messages, **options) == expected


@python_frontend
@pytest.mark.parametrize(
    "part",
    [
        case(
            "input", lambda: {"type": "input_image", "image_url": picture_url(), "detail": "auto"}
        ),
        case("untyped image string", lambda: {"image_url": picture_url()}),
        case("untyped image object", lambda: {"image_url": {"url": picture_url()}}),
        case("untyped video string", lambda: {"video_url": frames_url()}, qwen3),
        case("untyped video object", lambda: {"video_url": {"url": frames_url()}}, qwen3),
        case("unknown key", lambda: image() | {"caption": "blocks"}),
        case("bare string", lambda: "Look."),
        case("input_text", lambda: {"type": "input_text", "text": "Look."}),
        case("output_text", lambda: {"type": "output_text", "text": "Look."}),
        case("refusal", lambda: {"type": "refusal", "refusal": "No."}),
        case("thinking", lambda: {"type": "thinking", "thinking": "Hm."}),
        case("tool_reference", lambda: {"type": "tool_reference", "name": "look"}),
    ],
)
async def test_part_spellings(proxy, plain, part):
    # Beside a typed image, a picture that the proxy overlooked would be refused as a mixture.
    await agreed(proxy, plain, user(part(), image()))


@qwen3
@pytest.mark.parametrize("role", ["system", "user", "assistant", "tool"])
async def test_media_in_any_role(proxy, plain, role):
    earlier = {"role": role, "content": [image()], "tool_call_id": "call"}
    await agreed(proxy, plain, [earlier, *user(image())])


@python_frontend  # the Rust one refuses loopback URLs
async def test_a_url_whose_picture_changes(proxy, plain, pools):
    if "//127.0.0.1:" not in pools["encode"][0]:
        pytest.skip("the workers cannot reach this machine's loopback")

    async def download(_):
        return web.Response(body=current, content_type="image/png")

    async with serving(download) as url:
        messages = user(image(f"{url}/camera.png"))
        current = picture()
        before = await agreed(proxy, plain, messages)
        current = picture()
        assert await agreed(proxy, plain, messages) != before


@python_frontend
@pytest.mark.parametrize("stream", [False, True])
async def test_three_choices(proxy, plain, stream):
    # vLLM refuses several choices at temperature 0; a seed makes them repeatable instead.
    messages, options = user(image()), {"n": 3, "temperature": 1, "top_k": 5, "seed": 7}
    answers = await ask_all(proxy, messages, stream, **options)
    assert len(answers) == 3
    assert answers == await ask_all(plain, messages, stream, **options)


async def test_models(proxy):
    assert MODEL in [model.id async for model in proxy.models.list()]
