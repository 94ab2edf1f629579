"""Runs the random-chain properties on many seeds, without pytest's cost for each item."""

import argparse
import collections
import gc
import sys
import time
import traceback
from unittest import mock

import test_random_chains as chains
import torch
from support import cases

# Each property's share of the cases. The oracle's gradients cost several times its values.
SHARES = {
    chains.test_floating_values: 24,
    chains.test_gradients: 10,
    chains.test_broadcast_sums_count_every_term_once: 7,
    chains.test_writes_with_overlaps: 7,
    chains.test_integer_values: 1,
    chains.test_second_gradients: 1,
}
SCHEDULE = [function for function, share in SHARES.items() for _ in range(share)]
# The oracle's time goes with the size, so most cases stay within a few dozen tiles.
SMALL = 2_200
FULL_SIZE_EVERY = 49


def run_case(seed, device):
    function = SCHEDULE[seed % len(SCHEDULE)]
    limit = SMALL if seed % FULL_SIZE_EVERY else cases.MAX_ELEMENTS
    with mock.patch.object(cases, "MAX_ELEMENTS", limit):
        function(device, cases.seeded(function.__name__, seed))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=100_000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--device", type=torch.device, default="cpu")
    args = parser.parse_args()
    gc.freeze()  # Or each full collection walks all of PyTorch.
    counts, failed, start = collections.Counter(), [], time.process_time()
    for done, seed in enumerate(range(args.first, args.first + args.cases), start=1):
        counts[SCHEDULE[seed % len(SCHEDULE)].__name__] += 1
        try:
            run_case(seed, args.device)
        except Exception:
            failed.append(seed)
            print(f"Repeat with --first {seed} --cases 1\n{traceback.format_exc()}", flush=True)
        if done % 5000 == 0 or done == args.cases:
            seconds = time.process_time() - start
            print(f"{done} cases, {len(failed)} failed, {seconds:.0f} s of CPU", flush=True)
    print(*(f"{count:7} {name}" for name, count in counts.items()), sep="\n")
    sys.exit(f"Failed seeds: {failed}" if failed else 0)


if __name__ == "__main__":
    main()
