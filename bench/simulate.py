#!/usr/bin/env python3
"""Runs the scheduler's simulation over many seeds, and prints each that breaks an invariant."""

import argparse
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pprint import pprint

from harness import script
from simulation.checks import failure_of
from simulation.scenarios import draw


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1000, help="how many; default: 1000")
    parser.add_argument("--first", type=int, default=0, help="default: 0")
    parser.add_argument("--replay", type=int, metavar="SEED", help="run one, and show its scenario")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="default: one per core")
    parser.add_argument("--stop", action="store_true", help="stop at the first that fails")
    args = parser.parse_args()
    seeds = range(args.first, args.first + args.seeds)
    if args.replay is not None:
        seeds = range(args.replay, args.replay + 1)
        pprint(draw(args.replay), width=100, compact=True)
    failures = 0
    with ProcessPoolExecutor(args.jobs) as pool:
        for seed, failure in zip(seeds, pool.map(failure_of, seeds, chunksize=4), strict=True):
            if failure:
                failures += 1
                print(f"--replay {seed}: invariant {failure}", flush=True)
                if args.stop:
                    pool.shutdown(cancel_futures=True)
                    return 1
    print(f"{len(seeds) - failures} of {len(seeds)} seeds pass", file=sys.stderr)
    return int(failures > 0)


if __name__ == "__main__":
    script.run(main)
