"""The `epd-proxy` command."""

import argparse
import importlib
import importlib.metadata
import sys
from collections.abc import Sequence

from epd_proxy.errors import ConfigError

# Only the chosen command's module is imported.
_COMMANDS = {
    "serve": ("commands.serve", "run the proxy"),
    "check": ("commands.check", "validate a configuration, and with --live its workers"),
    "clean": ("commands.clean", "keep the folder of embeddings under a size"),
    "demo": ("commands.demo", "send a picture through a simulated fleet and show each stage"),
    "worker": ("commands.worker", "run a real worker, on Transformers or SGLang"),
    "bench": ("commands.bench", "measure an OpenAI-compatible server under a load of pictures"),
    "plan": ("commands.plan", "rank layouts of workers for the traffic in a request log"),
    "sim": ("testing.command", "run simulated workers, which need no GPU"),
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if words and words[0].startswith("-") and words[0] not in ("-h", "--help", "--version"):
        words.insert(0, "serve")  # vLLM's example proxy has no subcommands.
    parser = argparse.ArgumentParser(
        prog="epd-proxy", description="One front door for encoder, prefill and decode fleets."
    )
    parser.add_argument("--version", action="version", version=_version(words))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (module_name, summary) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if words[:1] == [name]:
            module = importlib.import_module(f"epd_proxy.{module_name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    args = parser.parse_args(words)
    try:
        return int(args.run(args))
    except ConfigError as error:
        print(f"epd-proxy: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def _version(words: list[str]) -> str:
    return importlib.metadata.version("epd-proxy") if "--version" in words else ""
