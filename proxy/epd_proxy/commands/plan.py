"""epd-proxy plan"""

import argparse
import json
import sys
from importlib.util import find_spec
from pathlib import Path

from tqdm import tqdm

from epd_proxy.commands.values import number, plot_file
from epd_proxy.errors import ConfigError
from epd_proxy.planning.capacity import Model
from epd_proxy.planning.card import Card, Costs
from epd_proxy.planning.example import example
from epd_proxy.planning.fit import batch_limit, fit
from epd_proxy.planning.ranking import MOST_CARDS, fewest, rank, searcher
from epd_proxy.planning.recording import Recording, read_recording
from epd_proxy.planning.report import report
from epd_proxy.planning.text import render
from epd_proxy.planning.trial import Settings
from epd_proxy.wire.body import Json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    count, seconds, ratio = number(int, 1), number(float, 0.001, 3600), number(float, 0.05, 20)
    add = parser.add_argument
    add("log", type=Path, nargs="?", metavar="LOG", help="the request log (a made-up example)")
    add("--fleet", metavar="NAME", help="whose requests to plan for (the first in the log)")

    add = parser.add_argument_group("the question").add_argument
    cards, rate = number(int, 1, MOST_CARDS), number(float, 0.001, 10**6)
    add("--workers", type=cards, metavar="N", help="rank the layouts of N cards (as in the log)")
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
    add("--max-num-seqs", type=count, metavar="N", help="as in vLLM (as in the log, or 256)")
    add("--kv-cache-tokens", type=count, metavar="N", help="of each worker (as in the log)")

    add = parser.add_argument_group("results").add_argument
    add("--json", action="store_true", help="print JSON, and the tables on standard error")
    add("--plot", type=plot_file, metavar="FILE", help="draw the best layouts (none)")


def run(args: argparse.Namespace) -> int:
    recording = _recording(args.log, args.fleet)
    recording.cache_tokens = args.kv_cache_tokens or recording.cache_tokens
    cache_tokens = Card.cache_tokens if recording.cache_tokens is None else recording.cache_tokens
    sequences = args.max_num_seqs or batch_limit(recording) or Card.sequences
    known = Card(Costs(), cache_tokens, sequences, encoder_speed=args.encoder_speed)
    fitted = fit(recording, known)
    bypass = recording.has_bypassed if args.bypass is None else args.bypass
    hold = recording.has_held if args.hold is None else args.hold
    model = Model(recording, fitted.card, Settings(args.ttft, args.tpot, bypass, hold))
    price = args.encoder_price
    with (
        tqdm(desc="Searching", unit=" layouts", leave=False, disable=None) as bar,
        searcher(model, bar.update) as search,
    ):
        if args.rate and not args.workers:
            ranking = fewest(model, args.rate, price, search)
        else:
            cards = args.workers or max(1, min(round(recording.layout().cost(price)), MOST_CARDS))
            ranking = rank(model, cards, price, search)
    result = report(recording, fitted, model, ranking, price, args.rate)
    print(render(result), file=sys.stderr if args.json else sys.stdout)
    if args.json:
        print(json.dumps(result, indent=2))
    if args.plot:
        _plot(result, args.plot)
    return 0


def _recording(log: Path | None, fleet: str | None) -> Recording:
    if log is None:
        if fleet is not None:
            raise ConfigError("--fleet needs a log to choose from")
        return example()
    try:
        return read_recording(log, fleet)
    except ConfigError as error:
        hint = (
            "plan reads only the proxy's request log. To get one from a trace, use bench --trace."
        )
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
