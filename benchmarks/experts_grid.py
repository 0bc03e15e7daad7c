"""The experts' speed-up over a grid of shapes, routes and thread counts, to find the worst cell."""

import argparse
import itertools
import statistics

import torch

from .experts import measure
from .timing import describe

TOKENS = (1, 16, 128, 1024)
WIDTHS = ((64, 32), (256, 128), (512, 512))  # dim, hidden
CHOICES = ((8, 2), (64, 4))  # experts, k


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, torch.get_num_threads()])
    parser.add_argument("--seconds", type=float, default=0.5, help="per cell, at least")
    parser.add_argument("--rounds", type=int, default=7, help="per cell, at least")
    args = parser.parse_args()
    args.device, args.dtype = torch.device("cpu"), "float32"
    cases = [(t, *w, *c) for t, w, c in itertools.product(TOKENS, WIDTHS, CHOICES)]

    print(f"{describe(args.device)}\n")
    print(
        "| threads | routes | pass | median | best | worst | cells below 1 |\n" + "| --- " * 7 + "|"
    )
    for threads, skewed, train in itertools.product(args.threads, (False, True), (True, False)):
        torch.set_num_threads(threads)
        found = {case: measure(case, skewed, train, args, in_full=False).speed_up for case in cases}
        ordered = sorted(found, key=found.__getitem__)
        line = [str(threads), "skewed" if skewed else "uniform", "train" if train else "infer"]
        line += [f"{x:.2f}" for x in (statistics.median(found.values()), found[ordered[-1]])]
        line.append(f"{found[ordered[0]]:.2f} at {ordered[0]}")
        line.append(", ".join(f"{case}: {found[case]:.2f}" for case in ordered if found[case] < 1))
        print(f"| {' | '.join(line)} |", flush=True)


if __name__ == "__main__":
    main()
