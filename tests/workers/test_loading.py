"""Each role reads only its own weights, and a model that cannot be run is one clear error."""

import logging
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from epd_proxy.errors import ConfigError
from epd_proxy.workers import weights
from epd_proxy.workers.checkpoint import Checkpoint
from tests.workers.rig import worker


@pytest.fixture
def keys_read(monkeypatch):
    keys, read = [], Checkpoint.read

    def recording(self, shard, wanted):
        for key, tensor in read(self, shard, wanted):
            keys.append(key)
            yield key, tensor

    monkeypatch.setattr(Checkpoint, "read", recording)
    return keys


def without(model, folder, is_dropped):
    shutil.copytree(model, folder)
    tensors = load_file(model / "model.safetensors")
    kept = {key: tensor for key, tensor in tensors.items() if not is_dropped(key)}
    save_file(kept, folder / "model.safetensors")
    return set(kept)


@pytest.mark.parametrize(("role", "skipped"), [("encode", "language_model"), ("decode", "visual")])
def test_a_role_needs_and_reads_only_its_own(qwen, tmp_path, keys_read, caplog, role, skipped):
    def is_foreign(key):
        return ("visual" in key) != (role == "encode")

    own = without(qwen, tmp_path / "part", is_foreign)
    for model in (qwen, tmp_path / "part"):
        keys_read.clear()
        with caplog.at_level(logging.INFO, "epd_proxy"):
            module = worker(role, model, tmp_path).model.module
        assert sorted(keys_read) == sorted(own)
        tensors = [*module.named_parameters(), *module.named_buffers()]
        assert all(tensor.is_meta == is_foreign(name) for name, tensor in tensors)
    assert f"skipped {skipped}" in caplog.text


def test_a_limit_of_zero_loads_no_tower(qwen, tmp_path, keys_read):
    module = worker("encode", qwen, tmp_path, limit_mm_per_prompt={"image": 0, "video": 0})
    assert not keys_read
    assert all(parameter.is_meta for parameter in module.model.module.parameters())


@pytest.mark.parametrize("modalities", [["image"], ["video"], ["image", "video", "audio"]])
def test_a_shared_tower_stays_while_either_modality_is_on(workers, modalities):
    family = workers[0].model.family
    assert weights.modules_for(family, "encode", modalities) == [family.model.model.visual]


def test_a_tower_is_compiled_once_and_run_before_serving(qwen, tmp_path, monkeypatch):
    compiled, calls = [], []

    def compile_(function, **_):
        compiled.append(function)
        return lambda *args, **kwargs: calls.append(1) or function(*args, **kwargs)

    monkeypatch.setattr(torch, "compile", compile_)
    encoder = worker("encode", qwen, tmp_path, compile=True)
    worker("decode", qwen, tmp_path, compile=True)
    assert (len(compiled), len(calls)) == (1, len(encoder.model.modalities))


def test_a_missing_tensor_is_not_made_up(qwen, tmp_path):
    without(qwen, tmp_path / "part", lambda key: key == "lm_head.weight")
    with pytest.raises(ConfigError, match=r"lacks 1 tensors, such as lm_head\.weight"):
        worker("decode", tmp_path / "part", tmp_path)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"limit_mm_per_prompt": {"audio": 1}}, "no audio processor"),
        ({"device": "abacus"}, "--device abacus"),
        ({"mm_processor_kwargs": {"size": "large"}}, "--mm-processor-kwargs"),
    ],
)
def test_an_unusable_option_stops_the_start(qwen, tmp_path, options, expected):
    with pytest.raises(ConfigError, match=expected):
        worker("encode", qwen, tmp_path, **options)


def test_another_family_is_refused_by_name(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(ConfigError, match="it is a gpt2; workers run idefics3 and qwen2_5_vl"):
        worker("decode", tmp_path, tmp_path)
