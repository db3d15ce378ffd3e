"""Random scenarios on the simulator, the runtime and the judge, until one diverges.

    python -m tests.benchmarks.soak [--first 0] [--count 1000000] [--minutes N]

A scenario depends on its seed alone, so ranges can be run apart, or taken up where they stopped.
Of every 23, 21 are timed scripts and one is a walk of steps, all under the extended rules. One is a
random model with every key, on which the two back ends are held only to each other.
"""

import argparse
import gc
import logging
import math
import sys
import time
import traceback
from collections import Counter

from tests.conformance.campaigns import extended_case, extended_timed_case, model_case

# Both are coprime with the number of mixes of rules, so each mix gets its share.
KINDS = 23
LAWS_EVERY = 13
REPORT_EVERY = 10_000


def scenario(seed):
    laws = seed % LAWS_EVERY == 0
    if seed % KINDS == 0:
        model_case(seed, laws=laws)
        return ["(a random model)"]
    if seed % KINDS == 1:
        return ["(steps)", *extended_case(seed, moves=25, laws=laws)]
    return ["(a timed script)", *extended_timed_case(seed, most_runs=2, laws=laws)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1_000_000, help="how many seeds")
    parser.add_argument("--minutes", type=float, default=math.inf, help="stop after so much CPU")
    parser.add_argument("--keep-going", action="store_true", help="go on past a divergence")
    options = parser.parse_args()
    # Models cancel nested runs whose undo fails, and the runtime rightly logs each.
    logging.getLogger("issue_runtime").disabled = True
    gc.freeze()  # Or each full collection walks through all that was imported.
    gc.set_threshold(20_000)
    reached, diverged, done = Counter(), [], 0

    def report():
        print(
            f"{done:,} scenarios from seed {options.first}, {len(diverged)} diverged, "
            f"{time.process_time():.0f} CPU seconds; go on with --first {options.first + done}",
            flush=True,
        )

    try:
        for seed in range(options.first, options.first + options.count):
            try:
                reached.update(scenario(seed))
            except Exception:
                diverged.append(seed)
                print(f"Replay with --first {seed} --count 1\n{traceback.format_exc()}", flush=True)
            done += 1
            out_of_time = time.process_time() > 60 * options.minutes
            if out_of_time or (diverged and not options.keep_going):
                break
            if done % REPORT_EVERY == 0:
                report()
    except KeyboardInterrupt:
        print("Interrupted.")
    for situation, count in reached.most_common():
        print(f"{count:10,} reached {situation}")
    report()
    return 1 if diverged else 0


if __name__ == "__main__":
    sys.exit(main())
