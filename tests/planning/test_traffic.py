"""What stays the same, and what is new, when a recording is played for longer or faster."""

from itertools import pairwise

import pytest

from epd_proxy.planning.recording import Item, Prompt, Recording, Served
from epd_proxy.planning.traffic import TrialTraffic

STEADY = [name for n in range(10) for name in (f"R{n}", f"A{n}", f"R{n}", f"B{n}")]
DWINDLING = [f"P{n}" for n in (*range(20), *range(19), 0)]


def served(at, words):
    """Each word is a piece of 100 tokens, and one in capitals is a picture. An answer takes 1 s."""
    words = words.split()
    keys = [int.from_bytes(" ".join(words[: n + 1]).encode()) % 2**61 for n in range(len(words))]
    items = [Item(int(word, 36), 1, n) for n, word in enumerate(words) if word.isupper()]
    pieces = [(key, 100 * (n + 1)) for n, key in enumerate(keys)]
    return Served(Prompt(100 * len(words), 10, pieces, tuple(items)), at, end=at + 1)


def played(requests, rounds=1, rate=1):
    return TrialTraffic(Recording(requests)).arrivals(rounds * len(requests), rate, 0)


@pytest.mark.parametrize(
    ("second", "pauses"),
    [
        (served(3, "rules A ask answer B ask"), [[0, 2]]),
        # This turn did not wait for the answer.
        (served(0.5, "rules A ask answer B ask"), [[0], [0]]),
        (served(60, "rules A ask answer B ask"), [[0], [0]]),  # No trial would wait that long.
        (served(3, "rules A other"), [[0], [0]]),
        (served(3, "rules B ask answer C ask"), [[0], [0]]),
    ],
)
def test_a_next_turn_waits_for_the_last_answer(second, pauses):
    sessions = played([served(0, "rules A ask"), second])
    assert [[pause for pause, _ in session] for _, session in sessions] == pauses


@pytest.mark.parametrize(
    ("prompts", "pictures"),
    [
        (["rules A ask", "rules B ask", "rules C ask"], 30),
        # A user's next turn is no other user.
        (["rules A ask", "rules A ask answer B ask", "rules C ask", "rules D ask"], 40),
        (["rules A one", "rules A two", "rules A three", "rules B one"], 11),
        # Half of the pictures repeat, but new pictures come as often at the end as at the start.
        ([f"rules {name} q{n}" for n, name in enumerate(STEADY)], 10 * 30),
        # New pictures stop coming, and most were seen twice, so few more are expected.
        ([f"rules {name} q{n}" for n, name in enumerate(DWINDLING)], 20),
    ],
)
def test_in_ten_rounds_only_the_popular_repeats(prompts, pictures):
    sessions = played([served(2 * n, words) for n, words in enumerate(prompts)], rounds=10)
    sent = [request.prompt for _, session in sessions for _, request in session]
    assert len({item.name for prompt in sent for item in prompt.items}) == pictures
    assert len({prompt.pieces[0] for prompt in sent}) == 1
    assert len({prompt.pieces[-1] for prompt in sent}) == len(sent) == 10 * len(prompts)


def test_a_next_turn_shares_all_of_the_last_prompt():
    first, second = served(0, "rules A ask"), served(3, "rules A answer B ask")
    first.prompt.pieces[-1] = (7, 230)
    _, turn = TrialTraffic(Recording([first, second])).prompts
    assert turn.pieces[:3] == first.prompt.pieces
    assert [turn.pieces[item.piece][1] for item in turn.items] == [200, 400]


def test_pieces_that_always_come_together_are_joined():
    requests = [served(0, "a b c d e F g h i"), served(0, "a b c x y z")]
    first, second = TrialTraffic(Recording(requests)).prompts
    assert [end for _, end in first.pieces] == [300, 500, 600, 800, 900]
    assert [end for _, end in second.pieces] == [300, 500, 600]
    assert first.pieces[first.items[0].piece][1] == 600


def test_bursts_are_kept_and_a_long_silence_is_not():
    times = [n // 4 + 3600 * (n >= 400) for n in range(800)]
    arrivals = played([served(at, f"ask{n}") for n, at in enumerate(times)], rate=40)
    gaps = [after - before for (before, _), (after, _) in pairwise(arrivals)]
    assert gaps == pytest.approx([0.1 * (n % 4 == 3) for n in range(799)], abs=0.005)
