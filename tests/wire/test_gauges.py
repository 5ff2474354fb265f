import math
import random
from dataclasses import astuple

import pytest

from epd_proxy.wire.gauges import Gauges, read_gauges, read_load

TEXT = b"""# HELP vllm:num_requests_running Requests in the batch.
vllm:num_requests_running{engine="0",model_name="a b"} 3.0
vllm:num_requests_running{engine="1",model_name="a b"} 4.0
vllm:num_requests_waiting{engine="1",model_name="a b"} 1.0
vllm:num_requests_waiting_by_reason{engine="1",reason="capacity"} 1.0
vllm:prompt_tokens_total{engine="0"} 1.5e+06
vllm:cache_config_info{block_size="16",engine="0",num_gpu_blocks="100"} 1.0
"""


def test_ranks_are_read_apart_or_summed():
    rest = {"prompt_tokens": 1.5e6, "cache_tokens": 1600}
    assert read_gauges(TEXT, by_rank=True) == {0: Gauges(3, 0, **rest), 1: Gauges(4, 1)}
    assert read_gauges(TEXT, by_rank=False) == {0: Gauges(7, 1, **rest)}


@pytest.mark.parametrize(
    ("reasons", "waiting"),
    [({}, 5), ({"capacity": 5}, 5), ({"capacity": 3, "deferred": 2}, 3), ({"deferred": 9}, 0)],
)
def test_only_requests_that_lack_capacity_count_as_waiting(reasons, waiting):
    text = "vllm:num_requests_waiting 5" + "".join(
        f'\nvllm:num_requests_waiting_by_reason{{reason="{reason}"}} {count}'
        for reason, count in reasons.items()
    )
    assert read_gauges(text.encode(), by_rank=False)[0].waiting == waiting


def test_the_time_in_the_front_end():
    text = b"vllm:request_render_duration_seconds_%b\n" * 2 % (b"count 4", b"sum 0.5")
    assert read_gauges(text, by_rank=False) == {0: Gauges(rendered=4, render_seconds=0.5)}


@pytest.mark.parametrize(
    ("labels", "tokens"),
    [
        ('block_size="16",num_gpu_blocks="None"', None),
        ('block_size="16",num_gpu_blocks="9",kv_cache_size_tokens="50"', 50),
        ('block_size="16",enable_prefix_caching="False",num_gpu_blocks="9"', 0),
    ],
)
def test_the_size_of_the_cache(labels, tokens):
    text = b"vllm:num_requests_running 1\nvllm:cache_config_info{%b} 1.0" % labels.encode()
    assert read_gauges(text, by_rank=False)[0].cache_tokens == tokens


def test_damaged_text_gives_sound_figures_or_none():
    rng = random.Random(0)
    junk = [b"NaN", b"-1", b"+Inf", b"1e308", b"\n", b'"', b"}", b"\xff", b"9" * 40, b""]
    for _ in range(2000):
        text = bytearray(TEXT)
        for _ in range(rng.randrange(1, 6)):
            at = rng.randrange(len(text))
            text[at : at + rng.randrange(4)] = rng.choice(junk)
        for gauges in read_gauges(bytes(text), by_rank=rng.random() < 0.5).values():
            assert all(each is None or 0 <= each < math.inf for each in astuple(gauges))
        assert all(
            each is None or 0 <= each < math.inf for each in read_load(bytes(text), []) or ()
        )


def test_sglang_gives_only_its_caches_size():
    text = b'sglang:max_total_num_tokens{model_name="m",tp_rank="0"} 4096.0\n'
    assert read_gauges(text, by_rank=False) == {0: Gauges(running=None, cache_tokens=4096)}


def test_the_load_of_either_engine():
    kv = b'vllm:kv_cache_usage_perc{engine="0"} 0.2\nvllm:kv_cache_usage_perc{engine="1"} 0.6\n'
    gaps = b"vllm:inter_token_latency_seconds_count 4\nvllm:inter_token_latency_seconds_sum 0.5\n"
    assert read_load(TEXT + kv + gaps, [Gauges(output_tokens=5)]) == (7, 1, 0.4, 5, 0, 0, 0.5)
    sglang = b'sglang:num_running_reqs{m="a"} 2.0\nsglang:num_queue_reqs 3\nsglang:token_usage NaN'
    assert (read_load(sglang, []), read_load(b"", [])) == ((2, 3, None, 0, 0, 0, 0), None)


def test_sglang_is_summed_over_data_parallel_ranks_alone():
    lines = [
        f'sglang:{name}{{dp_rank="{dp}",priority="{priority}",tp_rank="{tp}"}} {value}'
        for dp in range(2)
        for tp in range(8)
        for name, priority, value in (
            ("max_total_num_tokens", "", 1000),
            *(("num_running_reqs", *each) for each in (("", 5), ("0", 2), ("1", 3))),
            *(("num_queue_reqs", *each) for each in (("", 1), ("0", 1))),
        )
    ]
    text = "\n".join(lines).encode()
    assert read_gauges(text, by_rank=False)[0].cache_tokens == 2000
    assert read_load(text, [])[:2] == (10, 2)
