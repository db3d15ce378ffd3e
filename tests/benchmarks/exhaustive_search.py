"""Search every graph of five plain ops, and of two ops of every kind, or of as many as given.

Run as `python -m tests.benchmarks.exhaustive_search [PLAIN_OPS [OPS_OF_EVERY_KIND]]`.
"""

import sys
import time

from tests.spec.search import search, search_terms

if __name__ == "__main__":
    sizes = [*map(int, sys.argv[1:]), *(5, 2)[len(sys.argv) - 1 :]]
    for kind, size in zip((search, search_terms), sizes, strict=True):
        counts = ", ".join(f"{count:,} {name}" for name, count in kind(size).items())
        print(f"{kind.__name__}({size}): {counts}")
    print(f"No deadlock, broken invariant or broken law, in {time.process_time():.0f} CPU seconds.")
