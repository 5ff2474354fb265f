import json
import logging
import random
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import pytest

from epd_proxy.errors import ConfigError
from epd_proxy.loadgen.client import serialise
from epd_proxy.loadgen.experiment import Experiment
from epd_proxy.loadgen.replay import Replay
from epd_proxy.loadgen.traces import read_trace
from tests.support import chat, image, rig

RELEASED_LOG = (Path(__file__).parents[1] / "released/request-log-1.jsonl").read_text()
HEADER = "TIMESTAMP,NumImages,ContextTokens,GeneratedTokens\n"
AZURE = HEADER + "2024-01-31 23:59:58.5000000,2,1400,5\n2024-02-01 00:00:01.0000000,0,30,0\n"


def jsonl(*rows):
    return "".join(f"{json.dumps(row)}\n" for row in rows)


MOONCAKE = jsonl(
    {"timestamp": 3000, "input_length": 1100, "output_length": 7, "hash_ids": [1, 2, 5]},
    {"timestamp": 1000, "input_length": 1300, "output_length": 5, "hash_ids": [1, 2, 3]},
    {"timestamp": 5000, "input_length": 600, "output_length": 9, "hash_ids": [1, 4]},
)
AIPERF = jsonl(
    {"texts": ["a", "b"], "images": ["pictures\\a.png"], "image_uuids": ["u"], "output_length": 3},
    {"turns": [{"text": "c", "audio": "wav,AAAA"}, {"video": "data:,v", "delay": 250}]},
    {"session_id": 7, "texts": [{"name": "n", "contents": ["d"]}], "extra": {"top_k": 2}},
    {"session_id": 7, "text": "e"},
)
CHAT = {
    "model": "x",
    "messages": [{"role": "user", "content": "é"}],
    "seed": 2**70,
    "stream": False,
}
BODIES = jsonl(CHAT, {"custom_id": "1", "body": CHAT}, {"payload": CHAT})


@pytest.fixture
def replay(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("pictures").mkdir()
    Path("pictures/a.png").write_bytes(b"abc")

    def read(content, notes=None):
        Path("trace").write_bytes(content if isinstance(content, bytes) else content.encode())
        trace = read_trace(Path("trace"), 100, 256 * 256, [] if notes is None else notes)
        return Replay(trace=trace, requests=len(trace))

    return read


def bodies(traffic, run="a"):
    return [json.loads(serialise(t.body)) for c in traffic.conversations("m", run) for t in c]


def contents(traffic, run="a"):
    return [body["messages"][0]["content"] for body in bodies(traffic, run)]


def schedule(traffic):
    return pytest.approx(traffic.arrivals(traffic.recorded_rate or 1, 0), abs=1e-5)


def shared_tokens(one, other):
    pairs = zip(one[0]["text"].split(), other[0]["text"].split(), strict=False)
    return next(index for index, (a, b) in enumerate(pairs) if a != b)


def test_mooncake_keeps_its_lengths_prefixes_and_pace(replay):
    traffic = replay(MOONCAKE)
    prompts = contents(traffic)
    assert [len(text["text"].split()) for (text,) in prompts] == [1300, 1100, 600]
    assert [shared_tokens(*pair) for pair in combinations(prompts, 2)] == [1024, 512, 512]
    assert [(b["max_tokens"], b["ignore_eos"]) for b in bodies(traffic)] == [
        (n, True) for n in (5, 7, 9)
    ]
    assert (traffic.recorded_rate, traffic.arrivals(1, 0)) == (0.5, [0, 1, 2])
    assert shared_tokens(prompts[0], contents(traffic, "b")[0]) < 3


def test_a_short_trace_begins_again_with_new_content(replay):
    traffic = replace(replay(MOONCAKE), requests=5)
    prompts = contents(traffic)
    assert traffic.arrivals(0.5, 0) == [0, 2, 4, 6, 8]
    assert shared_tokens(prompts[0], prompts[3]) < 3
    assert shared_tokens(prompts[3], prompts[4]) == 1024


def test_aiperf(replay):
    traffic = replay(AIPERF)
    pauses = [[turn.pause for turn in each] for each in traffic.conversations("m", "a")]
    assert (pauses, traffic.recorded_rate) == ([[0], [0, 0.25], [0, 0]], None)
    sent = bodies(traffic)
    assert [len(body["messages"]) for body in sent] == [1, 1, 3, 1, 1]
    url = {"url": "data:image/png;base64,YWJj"}
    assert sent[0]["messages"][0]["content"][2] == {
        "type": "image_url",
        "image_url": url,
        "uuid": "u",
    }
    assert sent[2]["messages"][0]["content"][1]["audio_url"]["url"] == "data:audio/wav;base64,AAAA"
    assert (sent[0]["max_tokens"], sent[3]["top_k"]) == (3, 2)


def test_bodies_are_sent_as_they_are_with_a_salt_for_each_run(replay):
    traffic = replay(BODIES)
    first, *others = bodies(traffic)
    assert others == [first, first]
    assert (CHAT | {"model": "m", "stream": True}).items() <= first.items()
    assert first["cache_salt"] != bodies(traffic, "b")[0]["cache_salt"]


def test_azure_counts_pictures_as_part_of_the_prompt(replay):
    traffic = replay(AZURE)
    (*pictures, text), (alone,) = contents(traffic)
    assert len({part["image_url"]["url"] for part in pictures}) == 2
    assert [len(each["text"].split()) for each in (text, alone)] == [1400 - 2 * (16 + 64), 30]
    assert schedule(traffic) == [0, 2.5]


@pytest.mark.parametrize(
    "content",
    [
        "Azure, week 5\n\n" + AZURE.replace("\n", ",,\n") + ",,,\n",
        AZURE.replace(",", ";").replace(".", ",").replace("1400", "1.400"),
        AZURE.replace(",", "\t").replace("1400", "1400.0").lower(),
        HEADER + '59:58.5,2,"1,400",5\n00:01.0,0,3.0E+01,0\n',
        HEADER + "1/31/2024 11:59:58.5 PM,2,1400,5\n2/1/2024 12:00:01 AM,0,30,0\n",
        HEADER + "31.01.2024 23:59:58.5,2,1400,5\n01.02.2024 0:00:01,0,30,0\n",
        HEADER + "2024-01-31T23:59:58.5Z,2,1400,5\n2024-02-01 01:00:01+01:00,0,30,0\n",
    ],
)
def test_azure_from_a_spreadsheet(replay, content):
    saved, clean = replay(content), replay(AZURE)
    assert (bodies(saved), [0, 2.5]) == (bodies(clean), schedule(saved))


@pytest.mark.parametrize("content", [MOONCAKE, AIPERF, BODIES, AZURE, RELEASED_LOG])
def test_a_file_from_windows(replay, content):
    saved = replay("\ufeff\r\n" + content.replace("\n", "\r\n\r\n").rstrip())
    assert bodies(saved) == bodies(replay(content))


def test_an_old_log_replays_its_pictures_and_says_what_it_lacks(replay):
    notes = []
    prompts = contents(replay(RELEASED_LOG, notes))
    urls = [part["image_url"]["url"] for parts in prompts for part in parts[:-1]]
    assert list(map(urls.index, urls)) == [0, 0, 0, 3]
    assert len(urls[0].partition(",")[2]) == 16560
    assert [note[:14] for note in notes] == ["Lines of forma", "Requests that "]


async def test_the_replay_of_a_log_is_logged_like_the_original(replay, caplog):
    def logged():
        text = "".join(f"{r.message}\n" for r in caplog.records if r.name.endswith("requests"))
        caplog.clear()
        return text

    def figures(text):
        lines = [json.loads(line) for line in text.splitlines()[-4:]]
        items = [item for line in lines for item in line["inputs"]]
        hashes = [item["hash"] for item in items]
        media = [(hashes.index(item["hash"]), item["bytes"], item["pixels"]) for item in items]
        return [line["tokens"][key] for line in lines for key in ("prompt", "output")], media

    caplog.set_level(logging.INFO, "epd_proxy.requests")
    system = {"role": "system", "content": random.Random(0).randbytes(2000).hex()}
    small, large = image(1, 280), image(2, 420)
    async with rig({"log_requests": True}) as (client, fleet):
        for number, media in enumerate([(), (small,), (small, large), (large,)], 2):
            body = chat(*media, max_tokens=number)
            await client.post(body | {"messages": [system, *body["messages"]]})
        await client.settle()
        original, hits = logged(), fleet.decoders[0].stats.prefix_hit_tokens
        await Experiment(replay(original), concurrency=1).measure([client.url])
        await client.settle()
    tokens, media = figures(original)
    assert figures(logged()) == (pytest.approx(tokens, rel=0.01), media)
    assert fleet.decoders[0].stats.prefix_hit_tokens - hits == pytest.approx(hits, rel=0.05)
    assert hits > 2900


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "is no trace"),
        (HEADER, "holds no request"),
        (AZURE + "2024-02-01 00:00:02,0,many,1", "line 4: ContextTokens: "),
        (AZURE + "2024-02-01 00:00:02,,1,1", "line 4: NumImages: "),
        (AZURE + "2024-02-01 00:00:02,0,1,400,1", "line 4: 5 cells"),
        (AZURE + "2024-02-01 00:00:02,0,7", "line 4: GeneratedTokens: Field required"),
        (HEADER + "1/31/2024 23:59,0,1,1", "line 2: TIMESTAMP: .* no time with seconds"),
        (HEADER + "1/2/2024 1:00:00,0,1,1\n3/2/2024 1:00:01,0,1,1", "line 3: .* does not follow"),
        (MOONCAKE + "{", "line 4: Invalid JSON"),
        (MOONCAKE + '{"input_length": 5}', "line 4: timestamp: give every"),
        ('{"input_length": -1}', "line 1: input_length: "),
        ('{"input_length": 9, "hash_ids": [1, 2, 3, 4]}', "line 1: hash_ids: "),
        ('{"input_length": 9, "chat_id": 1}', "Bailian"),
        ('{"turns": [{"text": 1.5}]}', r"line 1: turns\.0\.text"),
        ('{"image": "b.png"}', "line 1: image: 'b.png': No such file"),
        ('{"prompt": "a"}', "line 1: no prompt"),
        ('{"body": {"prompt": "a"}}', "only chats"),
        ('{"text": "é"}'.encode("cp1252"), "line 1: not UTF-8"),
        (AZURE.encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_a_bad_trace_is_refused_with_its_cause(replay, content, words):
    with pytest.raises(ConfigError, match=words):
        replay(content)


@pytest.mark.parametrize("content", [MOONCAKE, AIPERF, BODIES, AZURE, RELEASED_LOG])
def test_a_damaged_trace_is_replayed_or_refused_in_one_line(replay, content):
    rng, refusals, served = random.Random(0), [], 0
    for _ in range(100):
        data = bytearray(content.encode())
        at = rng.randrange(len(data))
        data[at : at + rng.randrange(3)] = rng.choice(
            [b"", *b'" { [ , : - 0 . \0 \xff'.split(), b"\n"]
        )
        try:
            traffic = replay(bytes(data))
        except ConfigError as error:
            refusals.append(str(error))
        else:
            arrivals = traffic.arrivals(1, 0)
            assert arrivals == sorted(arrivals)
            assert len(arrivals) == len(traffic.conversations("m", "a"))
            served += len(bodies(traffic)) == traffic.requests
    assert served + len(refusals) == 100
    assert min(served, len(refusals)) > 10
    assert not any("\n" in message for message in refusals)


def replay_of(tmp_path, *rows):
    (file := tmp_path / "trace.jsonl").write_text(jsonl(*rows))
    return read_trace(file, 100, 1, [])


def test_aiperf_ids_may_cover_only_a_prefix(tmp_path):
    rows = [{"input_length": 1600, "hash_ids": [1, 2, 3]}] * 2
    first, second = (each.shape for each in replay_of(tmp_path, *rows))
    assert [piece.weight for piece in first] == [512, 512, 512, 64]
    assert [one == other for one, other in zip(first, second, strict=True)] == [True] * 3 + [False]


@pytest.mark.parametrize(
    ("rows", "weights"),
    [
        ([(1600, 3), (2500, 3)], [[512, 512, 512, 64], [512, 512, 512, 964]]),
        ([(2500, 3), (1600, 3)], [[512, 512, 512, 964], [512, 512, 512, 64]]),
        ([(2500, 3), (1024, 1), (2000, 0)], [[1024, 1024, 452], [1024], [2000]]),
        ([(16, 1), (40, 3)], [[16], [16, 16, 8]]),
    ],
)
def test_a_file_has_one_block_size(tmp_path, rows, weights):
    rows = [{"input_length": tokens, "hash_ids": [*range(ids)]} for tokens, ids in rows]
    shapes = [each.shape for each in replay_of(tmp_path, *rows)]
    assert [[piece.weight for piece in shape] for shape in shapes] == weights
    assert shapes[0][0] == shapes[1][0]


def test_aiperfs_name_of_its_format_is_no_part_of_the_request(tmp_path):
    (request,) = replay_of(tmp_path, {"type": "mooncake_trace", "messages": [{}], "seed": 1})
    assert list(request.fields) == ["seed"]


def test_the_rate_of_sessions_that_begin_together_counts_their_delays(tmp_path):
    turns = [{"timestamp": 0}, *[{"delay": 20_000}] * 2]
    rows = [{"session_id": name, "text": "Hi", **turn} for name in "ab" for turn in turns]
    replay = Replay(trace=replay_of(tmp_path, *rows), requests=6)
    assert (replay.recorded_rate, replay.arrivals(0.125, 0)) == (5 / 40, [0, 0])
