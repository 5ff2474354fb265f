"""epd-proxy check"""

import argparse
import logging
import textwrap

import uvloop

from epd_proxy.checking.diagnosis import Diagnosis, Finding
from epd_proxy.config import Config
from epd_proxy.config.flags import add_serve_flags, load_from_flags
from epd_proxy.fleet.discovery.watches import Watches
from epd_proxy.fleet.membership import Membership
from epd_proxy.pipeline.runtime import Runtime


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--live", action="store_true", help="send pictures or sounds through the workers"
    )
    add_serve_flags(parser)


def run(args: argparse.Namespace) -> int:
    config = load_from_flags(args)
    print("The configuration is valid.")
    for name, fleet in config.fleets.items():
        sizes = [
            f"{'pods for' if any(w.pods for w in pool.workers) else len(pool.workers)} {stage}"
            for stage, pool in fleet.pools().items()
        ]
        print(f"Fleet {name}: {', '.join(sizes)}", flush=True)
    if not args.live:
        return 0
    logging.getLogger("epd_proxy").setLevel(logging.ERROR)  # The table shows every failure.
    # Without probes no worker is ejected, so each shows its own error.
    probes = config.probes.model_copy(update={"interval": 0})
    return uvloop.run(_check(config.model_copy(update={"probes": probes})))


async def _check(config: Config) -> int:
    watches = Watches()
    try:
        failures = await watches.begin(config)
        config = Membership(config, pods=watches.listings(config)).effective()
        problems = dict.fromkeys([*failures, *watches.problems()])
    finally:
        await watches.end()
    for problem in problems:
        print(f"FAIL   {problem}")
    has_failed = bool(problems)
    for name in config.fleets:
        runtime = Runtime(config)
        try:
            await runtime.configure(config)
            (fleet,) = (fleet for fleet in runtime.fleets if fleet.name == name)
            findings = [finding async for finding in Diagnosis(runtime, config, fleet).run()]
        finally:
            await runtime.close()
        _print_table(name, findings)
        has_failed |= any(verdict.status == "FAIL" for _, verdict in findings)
    return int(has_failed)


def _print_table(fleet: str, findings: list[Finding]) -> None:
    width = max(len(subject) for subject, _ in findings)
    print(f"\nFleet {fleet}")
    for subject, (status, result, advice) in findings:
        printable = "".join(c if c.isprintable() else " " for c in result[:200])
        print(f"{status:<7}{subject:<{width}}  {printable}")
        if advice:
            lines = textwrap.fill(advice, 91, break_on_hyphens=False)  # Flags stay whole.
            print(textwrap.indent(lines, " " * 9))
