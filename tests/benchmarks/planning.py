"""How often `plan` gives the right size, and what the README's plan costs beside 1779a22's.

python -m tests.benchmarks.planning [sizes] [all-seeds] [readme]

`readme` needs git and a clone. It installs both versions as the README does, and runs its command.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import mean, median

import issue_sim
from tests.benchmarks.known_sizes import FILE
from tests.benchmarks.validation import row
from tests.shared_data import ROOT

SEEDS = range(5_000, 5_020)
TIMED_SEEDS = SEEDS[::5]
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


def installed(source, site):
    """The package alone in the folder `site`, compiled if that can be done."""
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--target", site, source], check=True)
    return site


def readme_plan(site, seed):
    """The answer of the package in `site`, and the CPU seconds of all its processes."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [site / "bin" / "issue-sim", "plan", ROOT / "models" / "ci.toml"]
    command += ["--target=p95<=20m", f"--seed={seed}", "--json"]
    env = {**os.environ, "PYTHONPATH": str(site)}
    done = subprocess.run(command, env=env, capture_output=True, check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return json.loads(done.stdout)["slots"], sum(after[:2]) - sum(before[:2])


def readme():
    ours, theirs = [], []
    with tempfile.TemporaryDirectory() as folder:
        unpack = f"git archive --prefix=source/ {RELEASED} | tar -xC {folder}"
        subprocess.run(unpack, shell=True, cwd=ROOT, check=True)
        this = installed(ROOT, Path(folder, "this"))
        released = installed(Path(folder, "source"), Path(folder, "released"))
        for seed in SEEDS:
            ours.append(readme_plan(this, seed))
            if seed in TIMED_SEEDS:
                theirs.append(readme_plan(released, seed))
    row("Version", "29 + 6", "Median CPU seconds", "Mean", "Most")
    for name, results in (("this", ours), (RELEASED, theirs)):
        right = sum(slots == {"linux": 29, "mac": 6} for slots, _ in results)
        seconds = [each for _, each in results]
        row(name, f"{right} of {len(results)}", median(seconds), mean(seconds), max(seconds))


if __name__ == "__main__":
    for part in sys.argv[1:] or ["sizes", "readme"]:
        {"sizes": sizes, "all-seeds": lambda: sizes(SEEDS), "readme": readme}[part]()
