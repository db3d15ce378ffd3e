"""What keys cost, and what a run pays that has none.

    python -m tests.benchmarks.keys [--keys 1000000] [--base 1779a22]

Each request is a one-op run that yields once, on 8 slots. Times are CPU time.
"""

import argparse
import asyncio
import gc
import os
import subprocess
import sys
import time
from statistics import median
from tempfile import TemporaryDirectory

import issue_runtime as issue

RUNS = 20_000


async def work(ctx):
    await asyncio.sleep(0)


def serve(port, runs, at_once, first_key=None):
    """Microseconds a run, with so many under way. From `first_key` on, each has a new key."""
    numbers = iter(range(runs))

    async def client():
        for number in numbers:
            key = {} if first_key is None else {"key": str(first_key + number)}
            await issue.retire({"a": issue.op(work, port=port)}, **key)

    async def clients():
        await asyncio.gather(*(client() for _ in range(at_once)))

    gc.collect()
    began = time.process_time()
    asyncio.run(clients())
    return (time.process_time() - began) / runs * 1e6


def keyed_port():
    return issue.Port(8, per_key=2, max_pending=8)


def memory(keys):
    port, tenth, blocks = keyed_port(), keys // 10, []
    for first_key in range(0, keys, tenth):
        serve(port, tenth, 100, first_key)
        gc.collect()
        blocks.append(sys.getallocatedblocks())
    print(f"allocated blocks: {blocks[0]:,} after {tenth:,} keys, {blocks[-1]:,} after {keys:,}")


def waiting_keys():
    for at_once in (100, 1000, 10_000):
        keyed, plain = serve(keyed_port(), RUNS, at_once, 0), serve(issue.Port(8), RUNS, at_once)
        print(f"{at_once:6,} keys wait: {keyed:.0f} us, {keyed / plain:.2f} of as many with no key")


def no_keys(base):
    def in_tree(tree):
        command, env = [sys.executable, __file__, "--plain"], {**os.environ, "PYTHONPATH": tree}
        return float(subprocess.check_output(command, env=env))

    root = os.path.dirname(os.path.dirname(issue.__file__))
    with TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", base], cwd=root)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        ratios = sorted(in_tree(root) / in_tree(folder) for _ in range(3))
    print(f"with no key: {median(ratios):.2f} of {base} ({ratios[0]:.2f} to {ratios[-1]:.2f})")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--keys", type=int, default=1_000_000)
    parser.add_argument("--base", default="1779a22")
    parser.add_argument("--plain", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.plain:
        print(serve(issue.Port(8), RUNS, 100))
        return
    waiting_keys()
    no_keys(given.base)
    memory(given.keys)


if __name__ == "__main__":
    main()
