"""epd-proxy plan"""

import argparse
import json
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from tqdm import tqdm

from epd_proxy.commands.traffic_flags import (
    WORKLOAD_FLAGS,
    add_workload_flags,
    check_flags,
    traffic_of,
)
from epd_proxy.commands.values import number, plot_file
from epd_proxy.errors import ConfigError
from epd_proxy.planning.architecture import read_architecture
from epd_proxy.planning.basis import Basis
from epd_proxy.planning.capacity import Simulator
from epd_proxy.planning.card import Card, Costs
from epd_proxy.planning.dry_run import dry_run
from epd_proxy.planning.evidence import about_the_load, basis_of
from epd_proxy.planning.fit import batch_limit, fit
from epd_proxy.planning.ranking import MOST_CARDS, Ranking, fewest, rank, searcher
from epd_proxy.planning.recording import STRETCH_REQUESTS, Recording, read_recording
from epd_proxy.planning.report import report
from epd_proxy.planning.roofline import GPUS, Roofline
from epd_proxy.planning.synthetic import example
from epd_proxy.planning.text import render
from epd_proxy.planning.trial import Settings
from epd_proxy.wire.body import Json

_USUAL_WORKERS, _GENERATED_REQUESTS = 8, 600
_ESTIMATE_ERROR = 0.35
_NEEDS = {
    **dict.fromkeys(
        ("card", "tp", "trace", "max_tokens", "image_dir", *WORKLOAD_FLAGS), ("model",)
    ),
    **dict.fromkeys(("fleet", "tenant"), ("log",)),
}
_EXCLUDES = {"log": ("model",)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    count, seconds, ratio = number(int, 1), number(float, 0.001, 3600), number(float, 0.05, 20)
    add = parser.add_argument
    add("log", type=Path, nargs="?", metavar="LOG", help="the request log (a made-up example)")
    add("--fleet", metavar="NAME", help="whose requests to plan for (the first in the log)")
    add("--tenant", metavar="NAME", help="plan for only this tenant's requests (all)")

    add = parser.add_argument_group("an estimate, with no log").add_argument
    add("--model", metavar="M", help="a model's id, its folder or its config.json (none)")
    add(
        "--card",
        type=str.lower,
        metavar="C",
        help=f"one of {', '.join(GPUS)} (required with --model)",
    )
    add("--tp", type=number(int, 1, 64), metavar="N", help="cards for each worker (1)")
    add(
        "--trace",
        type=Path,
        metavar="FILE",
        help="requests, in any format that bench replays (none)",
    )
    add("--max-tokens", type=number(int, 1, 10**5), metavar="N", help="tokens in each answer (32)")
    add_workload_flags(parser)

    add = parser.add_argument_group("the question").add_argument
    cards, rate = number(int, 1, MOST_CARDS), number(float, 0.001, 10**6)
    add(
        "--workers",
        type=cards,
        metavar="N",
        help="rank the layouts of N workers (as in the log, or 8)",
    )
    add(
        "--rate",
        type=rate,
        metavar="R",
        help="find the fewest cards for R requests a second (none)",
    )
    add("--ttft", type=seconds, default=1, metavar="S", help="seconds to the first token (1)")
    pace = number(float, 0.001, 5)  # A larger number is surely meant as milliseconds.
    add("--tpot", type=pace, default=0.05, metavar="S", help="seconds for each other (0.05)")

    add = parser.add_argument_group("the proxy's settings").add_argument
    either = argparse.BooleanOptionalAction
    add("--bypass", action=either, help="assume bypass: auto (if the log shows a bypass)")
    add("--hold", action=either, help="assume that it has the objective (if the log shows a hold)")

    add = parser.add_argument_group("the workers").add_argument
    add("--encoder-price", type=ratio, default=1, metavar="X", help="against the other cards (1)")
    add("--encoder-speed", type=ratio, default=1, metavar="X", help="against the other cards (1)")
    add(
        "--max-num-seqs", type=count, metavar="N", help="as in vLLM (as in the log, or its default)"
    )
    add("--kv-cache-tokens", type=count, metavar="N", help="of each worker (from the log or card)")

    add = parser.add_argument_group("results").add_argument
    add("--json", action="store_true", help="print JSON, and the tables on standard error")
    add("--plot", type=plot_file, metavar="FILE", help="draw the best layouts (none)")


def run(args: argparse.Namespace) -> int:
    check_flags(args, _NEEDS, _EXCLUDES)
    basis, simulator, ranking = _estimated(args) if args.model is not None else _from_a_log(args)
    result = report(basis, simulator, ranking, args.encoder_price, args.rate)
    print(render(result), file=sys.stderr if args.json else sys.stdout)
    if args.json:
        print(json.dumps(result, indent=2))
    if args.plot and not result["has_advice"]:
        print("No plot was drawn, since there is no advice", file=sys.stderr)
    elif args.plot:
        _plot(result, args.plot)
    return 0


def _from_a_log(args: argparse.Namespace) -> tuple[Basis, Simulator, Ranking]:
    recording = _recording(args.log, args.fleet)
    recording.cache_tokens = args.kv_cache_tokens or recording.cache_tokens
    # The costs are fitted to all requests, even if the plan is for one tenant.
    planned = recording if args.tenant is None else recording.of_tenant(args.tenant)
    cache_tokens = Card.cache_tokens if recording.cache_tokens is None else recording.cache_tokens
    sequences = args.max_num_seqs or batch_limit(recording) or Card.sequences
    fitted = fit(
        recording, Card(Costs(), cache_tokens, sequences, encoder_speed=args.encoder_speed)
    )
    bypass = recording.has_bypassed if args.bypass is None else args.bypass
    hold = recording.has_held if args.hold is None else args.hold
    whole = Simulator(recording, fitted.card, Settings(args.ttft, args.tpot, bypass, hold))
    simulator = whole if planned is recording else Simulator(planned, fitted.card, whole.settings)
    if (basis := basis_of(recording, fitted, whole)).refusal:
        return basis, simulator, {}
    ranking = _ranked(args, simulator, round(recording.layout().cost(args.encoder_price)))
    if planned is recording:
        basis.warnings += about_the_load(recording, simulator, ranking)
    else:
        count = len(planned.requests)
        basis.warnings.insert(0, f"The plan rests on {count:,} requests of tenant {args.tenant}.")
        basis.error += count**-0.5  # A small sample of the tenant's traffic adds an error.
    return basis, simulator, ranking


def _estimated(args: argparse.Namespace) -> tuple[Basis, Simulator, Ranking]:
    if args.card not in GPUS:
        raise ConfigError(f"--card: give one of {', '.join(GPUS)}. For another card, give a log.")
    architecture, tp = read_architecture(args.model), args.tp or 1
    roofline, vision = Roofline(architecture, GPUS[args.card], tp), architecture.vision_config
    asks_for_media = args.trace or args.image_dir or args.image_size
    if vision is None and args.images is None and not asks_for_media:
        args.images = 0
    args.requests, notes = _GENERATED_REQUESTS, list[str]()
    traffic = traffic_of(args, STRETCH_REQUESTS if args.trace else _GENERATED_REQUESTS, notes)
    recording = dry_run(traffic, vision.pixels_per_token if vision else 1)
    if vision is None and any(each.prompt.items for each in recording.requests):
        raise ConfigError("--model has no vision_config, but the requests have media")
    card = roofline.card()
    card = replace(
        card,
        cache_tokens=args.kv_cache_tokens or card.cache_tokens,
        sequences=args.max_num_seqs or card.sequences,
        encoder_speed=args.encoder_speed,
    )
    settings = Settings(args.ttft, args.tpot, bool(args.bypass), bool(args.hold))
    simulator = Simulator(recording, card, settings)
    longest = max(each.prompt.tokens + each.prompt.output for each in recording.requests)
    if longest > card.cache_tokens:
        raise ConfigError(
            f"a request of {longest:,} tokens does not fit a worker's KV cache of "
            f"{card.cache_tokens:,}. Give a larger --tp or --card."
        )
    if args.image_dir:
        notes.append("As in bench, the folder's pictures come again, and are then found in caches.")
    note = (
        "This is an estimate from the model's sizes and the card's data sheet. The costs of "
        "preprocessing, of the store and of a hand-off are assumed. Once one worker runs, "
        "plan again from its log."
    )
    estimate = {
        "model": args.model,
        "card": args.card,
        "tp": tp,
        "requests": len(recording.requests),
    }
    details = {
        "estimate": estimate,
        "costs": roofline.kernel_times() | {"kv_tokens": card.cache_tokens},
    }
    basis = Basis(details, [note, *notes], _ESTIMATE_ERROR)
    return basis, simulator, _ranked(args, simulator, _USUAL_WORKERS)


def _ranked(args: argparse.Namespace, simulator: Simulator, usual_workers: int) -> Ranking:
    with (
        tqdm(desc="Searching", unit=" layouts", leave=False, disable=None) as bar,
        searcher(simulator, bar.update) as search,
    ):
        if args.rate and not args.workers:
            return fewest(simulator, args.rate, args.encoder_price, search)
        workers = args.workers or max(1, min(usual_workers, MOST_CARDS))
        return rank(simulator, workers, args.encoder_price, search)


def _recording(log: Path | None, fleet: str | None) -> Recording:
    try:
        return example() if log is None else read_recording(log, fleet)
    except ConfigError as error:
        hint = "LOG is the proxy's request log. Give any other trace as --trace, with --model."
        raise ConfigError(f"{error}\n{hint}") from None


def _plot(result: Json, file: Path) -> None:
    if not find_spec("matplotlib"):
        print("No plot was drawn: install the bench extra, epd-proxy[bench]", file=sys.stderr)
        return
    from epd_proxy.planning.plot import draw  # matplotlib is optional, and slow to load

    try:
        draw(result, file)
    except OSError as error:
        raise ConfigError(f"--plot {file}: {error.strerror}") from None
