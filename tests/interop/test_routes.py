"""The routes that go to one decoder, where the test model has them."""

import pytest

from tests.interop.parts import image, picture_url
from tests.interop.rig import MODEL, only, user
from tests.interop.test_fields import assert_alike, call

pytestmark = only("qwen3")

SHORT = {"temperature": 0, "max_tokens": 4}
QUESTION = {"instructions": "Is it red?"}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions/batch", {"messages": [user(image()), user(image())], **SHORT}),
        ("/v1/chat/completions/", {"messages": user(image()), **SHORT}),
        ("/invocations", {"messages": user(image()), **SHORT}),
        ("/invocations", {"prompt": "Once", "stream": True, **SHORT}),
        ("/v1/chat/completions/render", {"messages": user(), **SHORT}),
        ("/v1/completions/render", {"prompt": "Once", **SHORT}),
        ("/v1/messages/render", {"messages": user(), **SHORT}),
        ("/v1/responses/render", {"input": "Once"}),
        ("/generative_scoring", {"query": "Is it", "items": ["red"], "label_token_ids": [70, 71]}),
        ("/v1/decisions", {"input": "A rose", "questions": [{"type": "predicate", **QUESTION}]}),
        (
            "/v1/systemone",
            {
                "state": "?",
                "images": [picture_url()],
                "questions": {"q": {"type": "noul", **QUESTION}},
            },
        ),
    ],
)
async def test_a_route(proxy, plain, path, body):
    ours, theirs = [await call(api, path, {"model": MODEL, **body}) for api in (proxy, plain)]
    assert not isinstance(theirs, int) or "questions" in body  # The test model answers no such.
    assert_alike([ours], [theirs])
