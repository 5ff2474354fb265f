"""The flags and environment variables of `serve`, which are those of vLLM's example proxy."""

import argparse
import os
from collections.abc import Callable
from functools import partial
from typing import Any

from epd_proxy.config.loading import load_with_overlay
from epd_proxy.config.schema import Config
from epd_proxy.errors import ConfigError


def _split(text: str) -> list[str]:
    if text.strip().lower() in ("none", "disable"):
        return []
    return [item.strip() for item in text.split(",") if item.strip()]


# Flags that set one key: flag, key, type, help.
_KEY_FLAGS: list[tuple[str, str, Callable[[str], object], str]] = [
    ("--host", "listen.host", str, "address to listen on (0.0.0.0)"),
    ("--port", "listen.port", int, "port to listen on (8000)"),
    ("--grpc-port", "listen.grpc_port", int, "port for vLLM's gRPC API (none)"),
    (
        "--root-path",
        "listen.root_path",
        str,
        "a prefix that a load balancer leaves on paths (none)",
    ),
    ("--processes", "processes", int, "processes that share the port (1)"),
    ("--media-urls", "media.urls", str, "the proxy downloads media, or the workers do (fetch)"),
    (
        "--allowed-media-hosts",
        "media.allowed_hosts",
        _split,
        "names, *.names and networks for media, separated by commas (any public host)",
    ),
    ("--decode-retries", "retries.per_request", int, "retries before the first token (2)"),
    ("--probe-interval", "probes.interval", float, "seconds between probes; 0 for none (5)"),
    ("--probe-timeout", "probes.timeout", float, "seconds that a probe may take (2)"),
    ("--fail-threshold", "probes.fail_threshold", int, "failures in a row that eject (3)"),
    ("--evicted-ttl", "probes.evicted_ttl", float, "seconds until a dead registration ends (900)"),
]
_METAVARS: dict[object, str] = {int: "N", float: "SECONDS", str: "HOST", _split: "HOSTS"}
_METAVARS |= {"media.urls": "{fetch,forward}", "listen.root_path": "PATH"}


def add_serve_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-c", "--config", metavar="FILE", help="YAML configuration; flags override it (none)")
    add("--encode-servers-urls", metavar="URLS", help="encoders, separated by commas (none)")
    add(
        "--prefill-servers-urls", metavar="URLS", help="prefill workers, separated by commas (none)"
    )
    add(
        "--decode-servers-urls",
        metavar="URLS",
        help="decode workers, separated by commas (those in --config)",
    )
    add(
        "--ec-consumer-zmq-addrs",
        metavar="ADDRS",
        help="Mooncake addresses by worker, then by replica, separated by commas (none)",
    )
    add("--ec-consumer-dp-size", type=int, metavar="N", help="replicas per consumer (1)")
    add("--dynamic-registration", action="store_true", help="let workers join by /instances")
    add("--no-rewrite", action="store_true", help="send consumers raw media, not metadata")
    add("--log-requests", action="store_true", help="log one line per request")
    add(
        "--enable-per-video-kwargs-slicing",
        action="store_true",
        help="has no effect, since slicing is always on",
    )
    for modality in ("image", "audio", "video"):
        text = "has no effect, since the proxy learns the marker from an encoder (none)"
        add(f"--{modality}-fanout-token-id", type=int, metavar="ID", help=text)
    for flag, key, kind, text in _KEY_FLAGS:
        add(flag, dest=key, type=kind, metavar=_METAVARS.get(key, _METAVARS.get(kind)), help=text)


def load_from_flags(args: argparse.Namespace) -> Config:
    return load_with_overlay(args.config or {}, partial(apply_flags, args))


def apply_flags(args: argparse.Namespace, settings: dict[str, Any]) -> None:
    """Flags win over the file, and the file over the environment."""
    for _, key, _, _ in _KEY_FLAGS:
        if (value := getattr(args, key)) is not None:
            _set(settings, key, value)
    if args.log_requests:
        settings["log_requests"] = True
    _apply_fleet_flags(args, settings)
    _apply_environment(settings)


def _apply_fleet_flags(args: argparse.Namespace, settings: dict[str, Any]) -> None:
    if args.no_rewrite:
        for fleet in _fleets(settings, create=not args.config):
            fleet["metadata_format"] = "raw"
    urls = {
        "encode": args.encode_servers_urls,
        "prefill": args.prefill_servers_urls,
        "decode": args.decode_servers_urls,
    }
    given = {stage: _split(text) for stage, text in urls.items() if text is not None}
    addresses = _split(args.ec_consumer_zmq_addrs or "")
    if args.dynamic_registration and (addresses or any(given.values())):
        raise ConfigError("--dynamic-registration excludes the URL and address flags")
    if not (args.config or args.dynamic_registration or given.get("decode")):
        raise ConfigError("give --config FILE, --decode-servers-urls or --dynamic-registration")
    if not (given or addresses or args.dynamic_registration or args.ec_consumer_dp_size):
        return
    fleets = _fleets(settings, create=True)
    if len(fleets) != 1:
        raise ConfigError("worker flags describe one fleet, and the file does not have just one")
    fleet = fleets[0]
    if args.dynamic_registration:
        fleet["dynamic_registration"] = True
    for stage, workers in given.items():
        if workers:
            _set(fleet, f"{stage}.workers", workers)
        else:
            fleet.pop(stage, None)
    if addresses or (args.ec_consumer_dp_size or 1) != 1:
        consumer = "prefill" if fleet.get("prefill") else "decode"
        replicated = _replicated(given.get(consumer), args.ec_consumer_dp_size or 1, addresses)
        _set(fleet, f"{consumer}.workers", replicated)


def _replicated(urls: list[str] | None, size: int, addresses: list[str]) -> list[dict[str, Any]]:
    if not urls:
        raise ConfigError("the --ec-consumer flags need the consumers' URLs as a flag too")
    if addresses and len(addresses) != len(urls) * size:
        raise ConfigError(
            f"--ec-consumer-zmq-addrs needs {len(urls) * size} addresses, one per worker and "
            f"replica, and has {len(addresses)}"
        )
    return [
        {"url": url, "dp_size": size, "ec_zmq_addrs": addresses[index * size : (index + 1) * size]}
        for index, url in enumerate(urls)
    ]


def _apply_environment(settings: dict[str, Any]) -> None:
    if (key := os.environ.get("ADMIN_API_KEY")) is not None:
        auth = settings.get("auth")
        if not (key.strip() or (isinstance(auth, dict) and auth.get("admin_key"))):
            raise ConfigError("ADMIN_API_KEY is empty; give it a value, or unset it")
        _set(settings, "auth.admin_key", key, replace=False)
    if (seconds := _number("VLLM_HTTP_TIMEOUT_KEEP_ALIVE")) is not None:
        # Half the workers' own limit, so that we close an idle connection before they do.
        _set(settings, "timeouts.worker_keep_alive", seconds / 2, replace=False)
    if (size := _number("ENCODER_MAX_BATCH_SIZE")) is not None:
        for fleet in _fleets(settings, create=False):
            if fleet.get("encode") or fleet.get("dynamic_registration") is True:
                _set(fleet, "encode.max_batch_images", size, replace=False)


def _number(variable: str) -> int | None:
    text = os.environ.get(variable, "").strip()
    if text and not text.isdecimal():
        raise ConfigError(f"{variable}: expected a whole number, 0 or more")
    return int(text) if text else None


def _fleets(settings: dict[str, Any], *, create: bool) -> list[dict[str, Any]]:
    if create and not settings.get("fleets"):
        settings["fleets"] = {"default": {}}
    fleets = settings.get("fleets")
    return [f for f in fleets.values() if isinstance(f, dict)] if isinstance(fleets, dict) else []


def _set(settings: dict[str, Any], key: str, value: object, *, replace: bool = True) -> None:
    section, _, name = key.rpartition(".")
    if section:
        if settings.get(section) is None:
            settings[section] = {}
        settings = settings[section]
    # A section of the wrong type is left for the schema to report.
    if isinstance(settings, dict) and (replace or settings.get(name) is None):
        settings[name] = value
