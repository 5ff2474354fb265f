"""Loads the weights of the modules that a role needs. The others stay on the meta device."""

import logging
from collections import defaultdict
from collections.abc import Collection
from typing import Any

import torch

from epd_proxy.errors import ConfigError
from epd_proxy.workers.checkpoint import Checkpoint
from epd_proxy.workers.families import Family

_log = logging.getLogger(__name__)


def towers(model: Any, modalities: Collection[str]) -> list[Any]:
    """Returns the encoder towers of these modalities. A shared tower is listed once."""
    found = dict.fromkeys(model.get_encoder(modality=modality) for modality in modalities)
    # Transformers answers with the model itself when it has no such tower.
    return [tower for tower in found if tower not in (model, model.base_model)]


def modules_for(family: Family, role: str, modalities: Collection[str]) -> list[Any]:
    model = family.model
    if role == "decode":
        return [model.get_decoder(), model.get_output_embeddings()]
    found = towers(model, modalities)
    return [*found, *map(model.get_submodule, family.projectors)] if found else []


def load(family: Family, modules: list[Any], checkpoint: Checkpoint, device: torch.device) -> None:
    model = family.model
    wanted = {id(parameter) for module in modules for parameter in module.parameters()}
    # Tied weights are one parameter with several names, of which a checkpoint may hold any.
    parameters = dict(model.named_parameters(remove_duplicate=False))
    sources: defaultdict[str, dict[str, Any]] = defaultdict(dict)
    for key, shard in checkpoint.shards().items() if wanted else ():
        parameter = parameters.get(family.parameter_name(key))
        if id(parameter) in wanted:
            wanted.remove(id(parameter))
            sources[shard][key] = parameter
    if wanted:
        name = next(name for name, parameter in parameters.items() if id(parameter) in wanted)
        raise ConfigError(f"the checkpoint lacks {len(wanted)} tensors, such as {name}")
    for shard, targets in sources.items():
        for key, tensor in checkpoint.read(shard, targets):
            if tensor.shape != targets[key].shape:
                raise ConfigError(f"the shape of {key} does not fit config.json")
            # The tensor is copied, so that the worker does not depend on the memory-mapped file.
            value = tensor.to(device, targets[key].dtype, copy=True)
            torch.utils.swap_tensors(targets[key], torch.nn.Parameter(value, requires_grad=False))
    for module in modules:
        _compute_buffers(model, module, device)
    _report(model)


def _compute_buffers(model: Any, root: Any, device: torch.device) -> None:
    """Computes the rotary frequencies, which checkpoints omit, as `from_pretrained` does."""
    for module in root.modules():
        if any(buffer.is_meta for buffer in module.buffers(recurse=False)):
            module.to_empty(device=device, recurse=False)
            model._init_weights(module)


def _report(model: Any) -> None:
    skipped: defaultdict[str, int] = defaultdict(int)
    for name, parameter in model.named_parameters():
        if parameter.is_meta:
            skipped[name.removeprefix("model.").partition(".")[0]] += parameter.numel()
    total = model.num_parameters()
    _log.info(
        "loaded %.1f of %.1f million parameters; skipped %s",
        (total - sum(skipped.values())) / 1e6,
        total / 1e6,
        ", ".join(f"{name} ({count / 1e6:.1f})" for name, count in skipped.items()),
    )
