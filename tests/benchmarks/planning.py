"""How often `plan` gives the right size, and what the README's plan costs beside 1779a22's.

python -m tests.benchmarks.planning [sizes] [all-seeds] [readme]
"""

import json
import resource
import subprocess
import sys
import tempfile
from statistics import mean, median

import issue_sim
from tests.benchmarks.known_sizes import FILE
from tests.benchmarks.validation import row
from tests.shared_data import ROOT

SEEDS = range(5_000, 5_020)
TIMED_SEEDS = 2
RELEASED = "1779a22"


def sizes(seeds=SEEDS[:5]):
    """The questions with known answers. Each has seeds of its own, so that none share luck."""
    row("Target", "Answer", "Right", "Interval holds", "Mean likelihood", "Most replications")
    for number, known in enumerate(json.loads(FILE.read_text())):
        model = issue_sim.from_dict(known["model"])
        plans = [issue_sim.plan(model, known["target"], seed=n + 100 * number) for n in seeds]
        right = [plan for plan in plans if plan.slots == known["slots"]]
        intervals = [plan.confirmation.verdicts[0].interval for plan in right]
        row(
            known["target"],
            " + ".join(map(str, known["slots"].values())),
            len(right),
            sum(low <= known["meets"] <= high for low, high in intervals),
            mean(plan.likelihood for plan in plans),
            max(plan.replications for plan in plans),
        )
        sys.stdout.flush()


def readme_plan(source, seed):
    """The answer of the package in `source`, and the CPU seconds of its whole process."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [sys.executable, "-c", "from issue_sim.cli import main; main()", "plan"]
    command += ["models/ci.toml", "--target=p95<=20m", "--workers=1", f"--seed={seed}", "--json"]
    done = subprocess.run(command, cwd=source, capture_output=True, check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return json.loads(done.stdout)["slots"], sum(after[:2]) - sum(before[:2])


def readme():
    ours, theirs = [], []
    with tempfile.TemporaryDirectory() as released:
        unpack = f"git archive {RELEASED} | tar -xC {released}"
        subprocess.run(unpack, shell=True, cwd=ROOT, check=True)
        for turn, seed in enumerate(SEEDS):
            ours.append(readme_plan(ROOT, seed))
            if turn % (len(SEEDS) // TIMED_SEEDS + 1) == 0:
                theirs.append(readme_plan(released, seed))
    row("Version", "29 + 6", "Median CPU seconds", "Most")
    for name, results in (("this", ours), (RELEASED, theirs)):
        right = sum(slots == {"linux": 29, "mac": 6} for slots, _ in results)
        seconds = [each for _, each in results]
        row(name, f"{right} of {len(results)}", median(seconds), max(seconds))


if __name__ == "__main__":
    for part in sys.argv[1:] or ["sizes", "readme"]:
        {"sizes": sizes, "all-seeds": lambda: sizes(SEEDS), "readme": readme}[part]()
