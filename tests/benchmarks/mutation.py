"""Mutation testing of `issue_spec` with mutmut, in a copy of the checkout.

    pip install mutmut
    python -m tests.benchmarks.mutation FOLDER [PART ...] [--share 0.1 [--seed 0]]

Each part faces only its own quick tests. Results stay in FOLDER, so a second call does only what
has changed, and `mutmut show NAME` in FOLDER/PART prints a survivor. `--share` tries only so much
of each part's mutants, drawn at random.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

from tests.shared_data import ROOT

TRANSCRIPTS = ["issuing", "journal", "pausing", "limits", "fan_out", "serving", "several_ports"]
TRANSCRIPTS += ["branches", "batches", "undo", "nesting", "providers", "traffic"]
TRANSCRIPTS += ["autoscaling", "readings", "shares"]
OTHERS = ["combinations", "refusals", "graph", "analysis", "trace"]
LAWS = "tests/spec/laws"


def files(*names):
    return [f"tests/spec/test_{name}.py" for name in names]


# What is mutated, what of that is left to another part, and the tests.
PARTS = {
    "machine": ("*/machine/*", [], files(*TRANSCRIPTS, *OTHERS, "growth")),
    "laws": ("*/laws/*", [], [LAWS, *files(*TRANSCRIPTS)]),
    "rest": ("*", ["*/machine/*", "*/laws/*"], files(*TRANSCRIPTS, *OTHERS, "trace_file")),
}
# pytest starts anew for each of thousands of mutants, so it is stripped to the bone.
UNUSED_PLUGINS = "cacheprovider doctest faulthandler junitxml logging pastebin threadexception"
PYTEST = ["--noconftest", "--assert=plain", "--tb=no", "--capture=no", "-k", "not many"]
PYTEST += [f"-pno:{plugin}" for plugin in [*UNUSED_PLUGINS.split(), "unraisableexception"]]
TARGET = 0.95


def mutate(folder, only, others, tests, share, seed):
    """Run mutmut, and return each mutant's name and what became of it."""
    for source in ("issue_spec", "tests/spec"):
        ignored = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / source, folder / source, ignore=ignored, dirs_exist_ok=True)
    table = {
        "source_paths": ["issue_spec"],
        "only_mutate": [only],
        "do_not_mutate": others,
        "pytest_add_cli_args": PYTEST,
        "pytest_add_cli_args_test_selection": tests,
        "use_git_change_detection": False,
    }
    lines = ["[tool.mutmut]", *(f"{key} = {json.dumps(value)}" for key, value in table.items())]
    lines += ["[tool.pytest.ini_options]", 'pythonpath = ["."]', 'filterwarnings = ["error"]']
    (folder / "pyproject.toml").write_text("\n".join(lines), "utf-8")
    mutmut = [sys.executable, "-m", "mutmut"]
    where = {"cwd": folder, "env": {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}}
    run = [*mutmut, "run", "--max-children=1"]

    def fates():
        listing = subprocess.check_output([*mutmut, "results", "--all=true"], text=True, **where)
        return dict(line.strip().split(": ") for line in listing.splitlines() if ": " in line)

    if share == 1:
        subprocess.run(run, check=True, **where)
        return fates()
    # This makes the mutants, and then fails, as none has that name.
    subprocess.run([*run, "none"], check=False, capture_output=True, **where)
    known = fates()
    sample = random.Random(seed).sample(sorted(known), round(share * len(known)))
    print(f"{len(sample):,} of {len(known):,} mutants in {folder.name}")
    if untried := [name for name in sample if known[name] not in ("killed", "timeout")]:
        subprocess.run([*run, *untried], check=True, **where)
    known = fates()
    return {name: known[name] for name in sample}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", default=PARTS, help=", ".join(PARTS))
    parser.add_argument("--share", type=float, default=1)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    fates = {}
    for part in options.parts:
        fates |= mutate(options.folder / part, *PARTS[part], options.share, options.seed)
    for name, fate in fates.items():
        if fate != "killed":
            print(f"{fate:10} {name}")
    counts = Counter(fates.values())
    share = (counts["killed"] + counts["timeout"]) / len(fates)
    print(f"{len(fates):,} mutants: {dict(counts)}; {share:.1%} killed or timed out")
    return share < TARGET


if __name__ == "__main__":
    sys.exit(main())
