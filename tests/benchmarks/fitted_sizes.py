"""Whether `plan`, on a history or after `fit`, gives the size that an independent replay gives.

    python -m tests.benchmarks.fitted_sizes [--seeds 101 102] [--only daily groups]

Each history is written as a CSV export. The target is a p95 at most 25% above the history's
own with ample slots. It exits 1 if a size is off by more than one slot, or a p95 by over 15%.
"""

import argparse
import math
import sys
import tempfile
from functools import cache, partial
from itertools import count
from pathlib import Path

import issue_sim
from issue_sim.backends import collected_rarely
from tests.fitting.histories import Pattern, demand, serve, write_history
from tests.history import queues

ALLOWANCE = 1.25
P95_TARGET = 0.15
AMPLE = 100

PATTERNS = {
    "steady": Pattern(),
    "daily": Pattern(daily=True, slots=(20,)),
    "weekly": Pattern(daily=True, weekly=True, days=21, per_hour=7, slots=(20,)),
    "groups": Pattern(groups=(1, 1, 2, 6), slots=(20,)),
    "bursts": Pattern(bursts=True, slots=(20,)),
    "closed": Pattern(clients=6, slots=(16,)),
    "scale": Pattern(scale=0.5),
    "linked": Pattern(linked=True),
    "slowdown": Pattern(slowdown=0.06),
    "two-sizes": Pattern(slowdown=0.06, clients=6, slots=(4, 12)),
    "gave-up": Pattern(patience=900, slots=(2,), per_hour=14, days=10),
    "daily+groups+scale": Pattern(daily=True, groups=(1, 1, 3), scale=0.4, slots=(24,)),
    "bursts+scale+slowdown": Pattern(bursts=True, scale=0.4, slowdown=0.03, slots=(24,)),
    "daily+gave-up": Pattern(daily=True, patience=900, slots=(5,)),
}


def replayed_p95(runs, pattern, slots):
    return queues.p95(serve(runs, pattern, slots)[1])


def errors_of(model, target, right, p95):
    """By how many slots the plan is off, and by what share the p95 at the right size."""
    planned = issue_sim.plan(model, f"p95<={target}s", neighbours=0, workers=1).slots
    played = issue_sim.run(model, slots={"linux": right}, gains=False, workers=1)
    return planned["linux"] - right if planned else math.inf, played.wall.p95 / p95 - 1


def compare(name, seed, folder):
    """Print a row, and return the errors of each route."""
    pattern = PATTERNS[name]
    runs = demand(pattern, seed)
    p95_at = cache(partial(replayed_p95, runs, pattern))
    target = round(ALLOWANCE * p95_at(AMPLE))
    right = next(slots for slots in count(1) if p95_at(slots) <= target)
    table = write_history(Path(folder, "ci.csv"), pattern, runs)
    fit = issue_sim.fit(table)
    errors = [
        errors_of(model, target, right, p95_at(right))
        for model in (issue_sim.load(table), fit.model)
    ]
    cells = "".join(f"{off:+8}{error:+8.1%}" for off, error in errors)
    kind = "recorded runs" if "recorded" in fit.keys else "formulas"
    print(f"{name:22}{seed:5}{len(runs):6}{right:6}{cells}  {kind}", flush=True)
    return errors


@collected_rarely()
def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, nargs="+", default=[101])
    parser.add_argument("--only", nargs="+", choices=PATTERNS, default=list(PATTERNS))
    options = parser.parse_args()
    print("pattern                seed  runs right  direct     p95  fitted     p95  model")
    with tempfile.TemporaryDirectory() as folder:
        results = [compare(name, seed, folder) for seed in options.seeds for name in options.only]
    missed = False
    for route, rows in zip(("Direct", "Fitted"), zip(*results, strict=True), strict=True):
        offs, errors = ([abs(figure) for figure in column] for column in zip(*rows, strict=True))
        print(
            f"{route}: the right size in {offs.count(0)} of {len(offs)}, and at worst {max(offs)}"
            f" off. The worst p95 error is {max(errors):.1%}."
        )
        missed |= max(offs) > 1 or max(errors) > P95_TARGET
    sys.exit(missed)


if __name__ == "__main__":
    main()
