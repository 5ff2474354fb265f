"""Layouts: splitting one into its items' expansions, and reading a worker's."""

import json
import random

from epd_proxy.wire.layout import (
    Expansion,
    NoLayoutError,
    expand,
    expansions_in,
    features_of,
    read_layout,
)

MARKERS = {"image": [900], "video": [901, 902, 903]}


def drawn(rng):
    ids, items = [], []
    for number in range(rng.randint(1, 5)):
        marker = MARKERS[modality := rng.choice(list(MARKERS))]
        ids += [*rng.choices(range(9), k=rng.randint(1, 4)), *marker]
        runs = [(marker[0], True, rng.randint(1, 9)), *[(800, False, 2)] * rng.randint(0, 1)]
        items.append((modality, Expansion(marker, runs, f"h{number}", f"h{number}", "QQ==")))
    return [*ids, *rng.choices(range(9), k=rng.randint(0, 3))], items


def test_a_layout_splits_into_what_it_was_made_of():
    rng = random.Random(0)
    for _ in range(500):
        ids, items = drawn(rng)
        layout = expand(ids, items)
        assert expansions_in(ids, layout) == [item for _, item in items]
        assert expand([*ids, *items[0][1].marker], items) is None
        assert expansions_in([99, *ids[1:]], layout) is None


def test_a_damaged_reply_is_refused_or_sound():
    rng, refused = random.Random(0), 0
    for _ in range(2000):
        layout = expand(*drawn(rng))
        entries = {span.identifier: {} for span in layout.spans}
        reply = {"prompt_token_ids": layout.token_ids, "features": features_of(layout)}
        data = bytearray(json.dumps(reply | {"ec_transfer_params": entries}).encode())
        assert read_layout(bytes(data)).layout == layout
        at = rng.randrange(len(data))
        data[at : at + rng.randrange(3)] = rng.choice(
            [b"9", b"-", b"null", b"[]", b'"', b"1.5", b""]
        )
        try:
            (ids, spans), _ = read_layout(bytes(data))
        except NoLayoutError:
            refused += 1
        else:
            ends = [0, *(span.offset + span.length for span in spans)]
            assert all(end <= span.offset for end, span in zip(ends, spans, strict=False))
            assert ends[-1] <= len(ids)
    assert refused > 1000
