"""A write that fails half way names its file, and leaves the old one as it was."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

resource = pytest.importorskip("resource")


@pytest.mark.parametrize(
    "arguments",
    [
        "run model.toml --no-gains --html out",
        "run model.toml --no-gains --trace out",
        "report runs.jsonl --perfetto out",
        "fit runs.jsonl --force --output out",
    ],
)
def test_the_error_names_the_file(command, model, arguments):
    command("run", model, "--no-gains", "--trace", "runs.jsonl")
    Path("out").write_text("old")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20, before[1]))  # Fails a write as a full disk does.
    try:
        message = command(*arguments.split(), exits=2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert message.endswith("issue-sim: error: out: File too large\n")
    assert sorted(os.listdir()) == ["model.toml", "out", "runs.jsonl"]
    assert Path("out").read_text() == "old"


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_print_that_fails_names_standard_output(command, model):
    command("run", model, "--no-gains", "--trace", "runs.jsonl")
    call = [sys.executable, "-c", "from issue_sim.cli import main; main()", "check", "runs.jsonl"]
    with open("/dev/full", "w") as full:
        done = subprocess.run(call, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.stderr.startswith("issue-sim: error: standard output: No space left on device")
