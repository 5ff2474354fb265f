"""Builds a Config from a file or a mapping, with flags and the environment laid over it."""

import difflib
import os
import re
from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from epd_proxy.config.references import substituted
from epd_proxy.config.schema import Config
from epd_proxy.config.tls import listener_context, worker_context
from epd_proxy.config.yaml_file import YamlFile
from epd_proxy.errors import ConfigError

KeyPath = tuple[str | int, ...]
Locate = Callable[[Sequence[str | int]], str]
Overlay = Callable[[dict[str, Any]], None]

_MAX_PROBLEMS_SHOWN = 5


def load_config(source: str | os.PathLike[str] | Mapping[str, Any]) -> Config:
    """Read a YAML file, or a mapping of the same shape. Raises ConfigError."""
    return load_with_overlay(source, lambda settings: None)


def load_with_overlay(
    source: str | os.PathLike[str] | Mapping[str, Any], overlay: Overlay
) -> Config:
    settings, locate = _read(source)
    if not isinstance(settings, Mapping):
        raise ConfigError(f"{locate(())}: expected `key: value` lines, with at least `fleets:`")
    settings = _expand(settings, (), locate)
    overlay(settings)
    try:
        config = Config.model_validate(settings)
    except ValidationError as error:
        problems = error.errors()[:_MAX_PROBLEMS_SHOWN]
        raise ConfigError("\n".join(_explain(problem, locate) for problem in problems)) from None
    if any(entry.ec_zmq_addrs for entry in config.worker_entries()):
        require_mooncake_extra()
    if any(entry.pods for entry in config.worker_entries()) and not find_spec("kubernetes_asyncio"):
        raise ConfigError("a pods entry needs epd-proxy's kubernetes extra")
    if config.listen.grpc_port is not None and not find_spec("grpc_health"):
        raise ConfigError("listen.grpc_port needs epd-proxy's grpc extra")
    if config.state is not None:
        _check_state_url(config.state.url)
    # Loading the certificates now refuses a bad one before anything changes.
    listener_context(config.tls)
    if config.tls.worker_ca_file:
        worker_context(config.tls.worker_ca_file)
    return config


def _check_state_url(url: str) -> None:
    if not (find_spec("redis") and find_spec("cryptography")):
        raise ConfigError(
            "state.url needs redis-py and cryptography: install epd-proxy with its state extra"
        )
    from redis.asyncio import ConnectionPool, RedisError

    try:
        pool = ConnectionPool.from_url(url)
        pool.connection_class(**pool.connection_kwargs)  # This does not connect.
    except (TypeError, ValueError, RedisError):
        raise ConfigError("state.url: redis-py does not take an option after its ?") from None


def require_mooncake_extra() -> None:
    if find_spec("zmq") is None:
        raise ConfigError("ec_zmq_addrs needs pyzmq: install epd-proxy with its mooncake extra")


def _read(source: str | os.PathLike[str] | Mapping[str, Any]) -> tuple[Any, Locate]:
    if isinstance(source, Mapping):
        return source, lambda path: "configuration"
    try:
        content = Path(source).read_bytes()
    except OSError as error:
        raise ConfigError(f"{os.fspath(source)}: {error.strerror}") from None
    file = YamlFile(os.fspath(source), content)
    return file.value, file.locate


def _expand(value: Any, path: KeyPath, locate: Locate) -> Any:
    if isinstance(value, Mapping):
        return {key: _expand(item, (*path, key), locate) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_expand(item, (*path, index), locate) for index, item in enumerate(value)]
    try:
        return substituted(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ConfigError(f"{locate(path)}: {dotted(path)}: {error}") from None


def dotted(path: Sequence[str | int]) -> str:
    return "".join(f"[{s}]" if isinstance(s, int) else f".{s}" for s in path).lstrip(".")


def describe(problem: ErrorDetails) -> str:
    """Words a validation problem without quoting the value, which may be a key."""
    match problem["type"]:
        case "missing":
            return "is required"
        case "too_short":
            return "needs at least one entry"
        case "model_type" | "dict_type":
            return "expected `key: value` lines under it"
        case "tuple_type":
            return "expected a list"
        case "literal_error":
            expected = problem["ctx"]["expected"]
            choices = re.findall(r"'(\w+)'", expected)
            close = difflib.get_close_matches(str(problem["input"]).lower(), choices, n=1)
            return f"expected {expected}" + (f"; did you mean {close[0]}?" if close else "")
    return problem["msg"].removeprefix("Value error, ").replace("Input should be", "expected")


def _explain(problem: ErrorDetails, locate: Locate) -> str:
    path = problem["loc"]
    if problem["type"] in ("unknown_key", "blank_key"):
        path = (*path, str(problem["ctx"]["key"]))
    return ": ".join(filter(None, [locate(path), dotted(path), describe(problem)]))
