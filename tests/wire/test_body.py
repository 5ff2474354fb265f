import json
import random

import pytest

from epd_proxy.config.schema import Limits
from epd_proxy.errors import ProxyError
from epd_proxy.wire.body import Body, Spliced, dump, dumps, loads
from epd_proxy.wire.json_weight import weight

LONG = "QUJD" * 400
STRINGS = [
    *("", "data", "data:", 'say "data:', '"data":"', "\\", "é☃😀", "\ud800", "\n"),
    *(f"data:image/png;base64,{LONG}", f"data:a/b;base64,{LONG}/\n{LONG}", LONG, f"data:é{LONG}"),
    *(f'x"data:{LONG}', f'"data":"{LONG}', f'data:{LONG}"', f"data:{LONG}\\", f"@{'0' * 25}"),
]
NUMBERS = [0, -1, 2, 2.0, 1e300, 2**64, -(10**40), 0.1, True, None]


def random_value(rng, depth=0):
    kind = rng.randrange(4 if depth < 4 else 2)
    if kind < 2:
        return rng.choice([STRINGS, NUMBERS][kind])
    if kind == 2:
        return [random_value(rng, depth + 1) for _ in range(rng.randrange(4))]
    return random_object(rng, depth + 1)


def random_object(rng, depth=0):
    keys = rng.choices([*STRINGS, "data", "data", "url"], k=rng.randrange(1, 5))
    return {key: random_value(rng, depth) for key in keys}


def random_text(rng):
    separators = rng.choice([(",", ":"), (", ", ": "), (" ,\n", "\t: ")])
    text = json.dumps(random_object(rng), separators=separators, ensure_ascii=rng.random() < 0.5)
    text = text.replace("/", "\\/") if rng.random() < 0.2 else text
    return text.replace("\ud800", "\\ud800").encode()


def parsed(raw, limits):
    body = Body(raw, limits)
    body.parse()
    return body


def round_trip(raw):
    body = parsed(raw, Limits())
    body.restore_unclaimed()
    return json.dumps(json.loads(dumps(body.tree)))


@pytest.mark.parametrize("seed", range(10))
def test_a_body_means_what_json_loads_says(seed):
    rng = random.Random(seed)
    for _ in range(150):
        raw = random_text(rng)
        assert round_trip(raw) == json.dumps(json.loads(raw))


@pytest.mark.parametrize("seed", range(10))
def test_a_damaged_body_is_refused_exactly_when_json_loads_refuses_it(seed):
    rng = random.Random(seed)
    for _ in range(200):
        raw = bytearray(random_text(rng))
        at = rng.randrange(1, len(raw))
        raw[at : at + rng.randrange(2)] = rng.choice([b"", b'"', b"\\", b"\xff", b"\x01", b":"])
        try:
            expected = json.dumps(json.loads(raw.decode()))
        except ValueError:
            with pytest.raises(ProxyError):
                round_trip(bytes(raw))
        else:
            assert round_trip(bytes(raw)) == expected


@pytest.mark.parametrize("oddity", ["", '"', "\\", "\n"])
@pytest.mark.parametrize("blocks", [1, 2])
def test_a_long_string_is_read_rightly_around_the_edges_of_its_blocks(oddity, blocks):
    for length in range(blocks * 128 * 1024 - 9, blocks * 128 * 1024 + 3):
        for rest in ("", "A" * 200_000):
            tree = {"url": f"data:{'A' * length}{oddity}{rest}", "next": "\\"}
            raw = json.dumps(tree).encode()
            body = parsed(raw, Limits())
            assert (body.tree["url"] in body.lifted) == (not oddity)
            assert round_trip(raw) == json.dumps(tree)


def test_media_is_a_view_of_the_bytes_that_came():
    raw = json.dumps({"url": f"data:image/png;base64,{LONG}"}).encode()
    body = parsed(raw, Limits())
    view = body.claim(body.tree["url"])
    assert view.obj is raw
    assert dump({"url": Spliced("", view)})[1] is view


def test_a_mark_from_one_body_means_nothing_in_another():
    mark = parsed(json.dumps({"data": LONG}).encode(), Limits()).tree["data"]
    body = parsed(json.dumps({"data": LONG, "forged": mark}).encode(), Limits())
    assert body.claim(body.tree["forged"]) is None


@pytest.mark.parametrize(
    "number", ["2", "2.0", "1e400", "1E-400", "0.10000000000000000001", "9" * 30, "9" * 5000, "NaN"]
)
@pytest.mark.parametrize("beside", ['"a"', '"\\ud800"'])
def test_numbers_keep_their_spelling(number, beside):
    text = f"[{number},{beside}]"
    assert dumps(loads(text.encode())).decode() == text


@pytest.mark.parametrize("innermost", [b"1", b'"a"', b"1.5"])
def test_nesting_is_counted_exactly(innermost):
    def nested(levels):
        return b'{"a":' + b"[" * (levels - 1) + innermost + b"]" * (levels - 1) + b"}"

    assert parsed(nested(8), Limits(max_nesting=8)).tree
    with pytest.raises(ProxyError, match="max_nesting"):
        parsed(nested(9), Limits(max_nesting=8))


def test_text_has_a_limit_of_its_own_that_media_and_tensors_do_not_count_towards():
    limits = Limits(max_text_bytes=4096)
    with pytest.raises(ProxyError, match="max_text_bytes"):
        parsed(json.dumps({"text": "a b " * 2000}).encode(), limits)
    tree = {"url": f"data:a/b;base64,{LONG * 100}", "tensor": LONG * 100}
    body = parsed(json.dumps(tree).encode(), limits)
    body.restore_unclaimed()
    assert json.loads(dumps(body.tree)) == tree


@pytest.mark.parametrize("unit", [rb"QUJD\/+==", rb"QUJD/\u002B\u003d=", rb"QUJD\r\n/+=\n="])
@pytest.mark.parametrize("shift", range(7))
def test_large_media_is_unescaped_wherever_its_blocks_end(unit, shift):
    start = b"data:a/b;base64," + b"A" * shift
    body = parsed(b'{"url":"%b%b"}' % (start, unit * 130_000), Limits())
    assert body.claim(body.tree["url"]) == start + b"QUJD/+==" * 130_000


@pytest.mark.parametrize("seed", range(5))
def test_what_strings_hold_adds_nothing_to_a_bodys_weight(seed):
    rng = random.Random(seed)
    for _ in range(200):
        texts = ["".join(rng.choices('\\",[{.e1', k=rng.randrange(80))) for _ in range(5)]
        assert weight(json.dumps(texts).encode(), 10**6) == weight(b'["","","","",""]', 10**6)
