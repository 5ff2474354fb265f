"""A recording of traffic that was never sent: the requests that `epd-proxy bench` would make."""

from dataclasses import replace
from zlib import crc32

from epd_proxy.config import load_config
from epd_proxy.config.engines import ENGINES
from epd_proxy.config.schema import Config
from epd_proxy.errors import ConfigError, ProxyError
from epd_proxy.loadgen.client import serialise
from epd_proxy.loadgen.tokens import TokenCounts
from epd_proxy.loadgen.workload import Traffic
from epd_proxy.planning.recording import Item, Prompt, Recording, Served
from epd_proxy.planning.roofline import FRAMES_PER_TOKEN
from epd_proxy.wire.apis import APIS
from epd_proxy.wire.body import Body, Json
from epd_proxy.wire.cost import encoding_cost
from epd_proxy.wire.prefix import USUAL_TOKENS
from epd_proxy.wire.request import JsonRequest

# Trials set their own rates. These times only keep requests in order and conversations together.
_SECONDS, _REQUEST_SECONDS = 120, 1
_DELIMITER_TOKENS = 2  # The tokens around a picture.
_LARGEST_PIXELS = 2**28


def dry_run(traffic: Traffic, pixels_per_token: int) -> Recording:
    """Each request is read as the proxy would read it."""
    per_pixel = 1 / pixels_per_token
    rates = (USUAL_TOKENS[0], _DELIMITER_TOKENS, per_pixel, per_pixel / FRAMES_PER_TOKEN)
    sizes = [
        (0, _DELIMITER_TOKENS),
        (_LARGEST_PIXELS, _DELIMITER_TOKENS + _LARGEST_PIXELS * per_pixel),
    ]
    traffic = replace(traffic, counts=TokenCounts(samples={"image": sizes}))
    config = load_config({"fleets": {"plan": {"decode": {"workers": ["http://decode"]}}}})
    starts, requests = traffic.arrivals(traffic.requests / _SECONDS, 0), []
    for at, turns in zip(starts, traffic.conversations("model", "plan"), strict=True):
        for body, pause in turns:
            prompt, at = _prompt(body, config, rates, traffic.max_tokens), at + pause
            requests.append(Served(prompt, at, end=(at := at + _REQUEST_SECONDS)))
    return Recording(sorted(requests, key=lambda each: each.at), len(requests))


def _prompt(body: Json, config: Config, rates: tuple[float, ...], output: int) -> Prompt:
    try:
        tree = Body(serialise(body), config.limits)
        request = JsonRequest(APIS["/v1/chat/completions"], tree, config)
        request.bind(ENGINES["vllm"], {})
    except ProxyError as error:
        raise ConfigError(f"the proxy would refuse one of the requests: {error.message}") from None
    request.name_media("plan", "", "")
    prefix = request.prefix(rates)
    pieces = [
        (key, max(round(end), 1)) for key, end in zip(prefix.hashes, prefix.ends[1:], strict=True)
    ]
    items = tuple(
        Item(
            crc32((m.url or m.uuid).encode(errors="replace")),
            encoding_cost(m),
            piece,
            m.modality == "image",
        )
        for piece, m, _ in prefix.media
    )
    return Prompt(pieces[-1][1], request.output_limit() or output, pieces, items)
