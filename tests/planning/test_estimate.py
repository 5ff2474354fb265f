"""`plan --model`: from a `config.json` and a card's name to a plan."""

import asyncio
import json
import random

import pytest
from aiohttp import web

from epd_proxy.cli import main
from epd_proxy.commands.traffic_flags import workload_of
from epd_proxy.errors import ConfigError
from epd_proxy.planning.architecture import Architecture, read_architecture
from epd_proxy.planning.dry_run import dry_run
from epd_proxy.planning.roofline import ALLOWANCE, GPUS, Roofline
from tests.support import merged, scripted

# A made-up model of 1.34 billion weights, with 64 KiB of KV cache for each token.
TEXT = {
    "model_type": "qwen3",
    "hidden_size": 2048,
    "num_hidden_layers": 16,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "intermediate_size": 8192,
    "vocab_size": 80_000,
}
VISION = {"depth": 24, "hidden_size": 1024, "patch_size": 14, "spatial_merge_size": 2}
MODEL = {"text_config": TEXT, "vision_config": VISION}


@pytest.fixture
def config(tmp_path):
    def write(fields=MODEL):
        (tmp_path / "config.json").write_text(json.dumps(fields))
        return str(tmp_path)

    return write


def roofline(changes=None, card="h100", tp=1):
    return Roofline(Architecture.model_validate(merged(MODEL, changes or {})), GPUS[card], tp)


def test_the_arithmetic_by_hand():
    layers, vocabulary, vision = 16 * 2048 * (2 * 128 * 24 + 3 * 8192), 80_000 * 2048, 327e6
    room = 0.9 * 80 * 2**30 - 3.3e9 - 2 * (layers + 2 * vocabulary + vision)
    assert roofline().kv_tokens == pytest.approx(room / 2**16, rel=0.001)
    reading = 2 * (layers + vocabulary) / (0.85 * 3350e9)
    assert roofline().decode(1, 0) == pytest.approx(16 * 35e-6 + reading, rel=0.01)
    assert roofline().prefill(32_768) > 5 * roofline().prefill(8192)
    assert roofline().encode(4096) > 5 * roofline().encode(1024)


def test_what_makes_a_step_quicker():
    usual, experts = roofline(), {"num_experts": 8, "num_experts_per_tok": 2}
    sparse = roofline({"text_config": experts | {"moe_intermediate_size": 1024}})
    for other in (
        roofline(tp=2),
        roofline({"quantization_config": {"quant_method": "fp8"}}),
        sparse,
    ):
        assert other.decode(1, 1024) < usual.decode(1, 1024)
    assert sparse.decode(64, 1024) > 0.95 * usual.decode(64, 1024), "a batch uses every expert"
    card = sparse.card()
    for batch in (1, 4, 64):
        step = card.costs.step + card.experts_seconds(batch) + batch * card.costs.decode_sequence
        assert step == pytest.approx(ALLOWANCE * sparse.decode(batch, 0))


def test_generated_requests_keep_their_shape():
    workload = workload_of(
        requests=8, turns=2, image_size=(560, 560), prefix_tokens=1000, max_tokens=9
    )
    prompts = [each.prompt for each in dry_run(workload, 28 * 28).requests]
    assert sorted(round(each.tokens, -2) for each in prompts) == [1400] * 4 + [1800] * 4
    assert len({each.pieces[0] for each in prompts}) == 1
    assert len({item.name for each in prompts for item in each.items}) == 8
    assert {each.output for each in prompts} == {9}


@pytest.mark.parametrize("is_trace", [False, True])
def test_a_plan_with_no_log(config, capsys, tmp_path, is_trace):
    rows = [{"timestamp": 100 * n, "input_length": 9000, "output_length": 20} for n in range(30)]
    (trace := tmp_path / "trace").write_text("\n".join(map(json.dumps, rows)))
    traffic = [f"--trace={trace}"] if is_trace else ["--images=4", "--image-size=700x700"]
    question = ["--card=L4", "--workers=2", "--ttft=3", "--tpot=0.2"]
    assert main(["plan", f"--model={config()}", *question, "--json", *traffic]) == 0
    out, text = capsys.readouterr()
    plan = json.loads(out)
    assert plan["costs"] == roofline(card="l4").kernel_times()
    assert len(plan["layouts"]) == 3
    assert plan["layouts"][0]["capacity_per_s"] > 0
    assert "This is an estimate" in text


@pytest.mark.parametrize(
    ("changes", "flags", "message"),
    [
        ({}, "", "--card: give one of l4,"),
        ({}, "--card=tpu", "For another card, give a log"),
        ({}, "--card=h100 --tp=3", "--tp must divide the model's 16 attention heads"),
        ({}, "--card=h100 requests.log", "--model is not allowed with a log"),
        ({"text_config": {"num_hidden_layers": 400}}, "--card=l4", "Give a larger --tp or --card"),
        ({"text_config": {"model_type": "jamba"}}, "--card=h100", "give a request log"),
        ({"text_config": {"sliding_window": 4096}}, "--card=h100", "sliding attention"),
        ({}, "--card=h100 --kv-cache-tokens=100", "does not fit a worker's KV cache"),
        ({"vision_config": {"depth": None}}, "--card=h100", "(vision_config.depth: "),
        ({"vision_config": None}, "--card=h100 --images=1", "the requests have media"),
        ({"quantization_config": {"quant_method": "x"}}, "--card=h100", "how many bits"),
    ],
)
def test_what_cannot_be_estimated_says_what_to_give(config, capsys, changes, flags, message):
    assert main(["plan", f"--model={config(merged(MODEL, changes))}", *flags.split()]) == 2
    assert message in capsys.readouterr().err


def test_the_sizes_may_be_at_the_top_of_the_file(config):
    flat = read_architecture(config(TEXT | {"vision_config": VISION}) + "/config.json")
    assert flat == read_architecture(config())


async def test_a_models_id_is_looked_up_on_the_hub(monkeypatch):
    async def hub(request):
        is_known = request.path == "/org/model/resolve/main/config.json"
        return web.json_response(MODEL, status=200 if is_known else 404)

    async with scripted(hub) as url:
        monkeypatch.setenv("HF_ENDPOINT", url)
        assert (await asyncio.to_thread(read_architecture, "org/model")).vision_config.depth == 24
        with pytest.raises(ConfigError, match="the hub answered 404"):
            await asyncio.to_thread(read_architecture, "org/other")


@pytest.mark.parametrize("seed", range(5))
def test_any_file_gives_positive_costs_or_a_message(config, seed):
    rng, odd = random.Random(seed), [None, 0, -1, 1, 7, 10**7, 10**30, 1.5, "x", [], {}, True]
    names = [*TEXT, *VISION, "head_dim", "num_experts", "num_experts_per_tok", "layer_types"]
    for _ in range(200):
        part = rng.choice(list(MODEL))
        change = {rng.choice(names): rng.choice(odd)} if rng.random() < 0.9 else rng.choice(odd)
        fields = MODEL | {part: MODEL[part] | change if isinstance(change, dict) else change}
        try:
            found = Roofline(read_architecture(config(fields)), GPUS["h100"], 1)
        except ConfigError:
            continue
        assert min(found.card().costs) >= 0 < found.decode(1, 1)
