"""The CPU time of `fit` on a table of 100,000 rows, beside that of an earlier commit.

    python -m tests.benchmarks.fit_speed [--rows 100000] [--base 1779a22]

Runners take 5 s to start in one table, and no time in the other. It exits 1 if `fit` takes over a
third of the earlier time on the first.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.fitting.histories import history
from tests.shared_data import ROOT

TARGET = 1 / 3


def cpu_seconds(source, table):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    code = "import sys, issue_sim; issue_sim.fit(sys.argv[1])"
    subprocess.run([sys.executable, "-c", code, table], cwd=source, check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--base", default="1779a22")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", options.base], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        # Four jobs a run, with a daily peak that fills the pool.
        keys = {"daily": True, "slots": (24,), "per_hour": 30, "days": options.rows / 4 / 30 / 24}
        ratios = []
        for startup in (5, 0):
            table = history(Path(folder, "ci.csv"), startup=startup, **keys)
            ours, theirs = cpu_seconds(ROOT, table), cpu_seconds(folder, table)
            ratios.append(ours / theirs)
            print(
                f"start-up {startup} s: {ours:.1f} s against {theirs:.1f} s, {ratios[-1]:.2f}",
                flush=True,
            )
    sys.exit(ratios[0] > TARGET)


if __name__ == "__main__":
    main()
