"""Progress, Ctrl-C and clusters, with real processes."""

import os
import select
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress

import pytest

from issue_sim.cli import options

RANDOM = """
ports.p.slots = 2
ops.job = { port = "p", duration = { dist = "exponential", mean = 1 } }
arrivals = { rate = 1.5, runs = 100 }
"""
PATIENCE = 60


@contextmanager
def on_a_terminal(folder, *arguments):
    """The command in a process group of its own, and a function that reads its standard error."""
    pty = pytest.importorskip("pty")
    ours, theirs = pty.openpty()
    process = subprocess.Popen(
        [sys.executable, "-c", "from issue_sim.cli import main; main()", *arguments],
        cwd=folder,
        stdout=subprocess.PIPE,
        stderr=theirs,
        env={**os.environ, "TERM": "xterm"},
        start_new_session=True,
        # A shell starts background jobs, perhaps this one, with Ctrl-C ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    os.close(theirs)

    def read_until(text=None):
        """With no text, until every process that holds the terminal has ended."""
        seen = b""
        while not (text and text in seen):
            assert select.select([ours], [], [], PATIENCE)[0], seen
            try:
                more = os.read(ours, 4096)
            except OSError:
                more = b""
            if not more:
                assert text is None, seen
                break
            seen += more
        return seen

    try:
        yield process, read_until
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate()
        os.close(ours)


ENDLESS = "run", "m.toml", "--replications", "9000000", "--workers", "2", "--trace", "out.jsonl"
WORKERS_HAVE_STARTED = b"0:00:03"  # on the progress bar's clock


def test_ctrl_c_ends_the_command_and_its_workers_and_leaves_nothing(tmp_path):
    (tmp_path / "m.toml").write_text(RANDOM)
    with on_a_terminal(tmp_path, *ENDLESS) as (process, read_until):
        read_until(WORKERS_HAVE_STARTED)
        os.killpg(process.pid, signal.SIGINT)
        rest = read_until()
        assert (process.wait(PATIENCE), process.stdout.read()) == (130, b"")
    assert b"\x1b[?25h" in rest, "the cursor is shown again"
    assert rest.rstrip().endswith(b"issue-sim: interrupted") and b"Traceback" not in rest
    assert os.listdir(tmp_path) == ["m.toml"]


def test_workers_do_not_outlive_a_command_that_is_killed(tmp_path):
    (tmp_path / "m.toml").write_text(RANDOM)
    with on_a_terminal(tmp_path, *ENDLESS) as (process, read_until):
        read_until(WORKERS_HAVE_STARTED)
        process.kill()
        assert b"Traceback" not in read_until()


def test_a_cluster_gives_the_answer_that_one_process_does(command, model, cluster):
    model.write_text(RANDOM)
    question = "plan", model, "--target", "p95<=3.5", "--replications", 6, "--json"
    assert command(*question, "--dask", cluster.scheduler_address) == command(*question)
    assert cluster.scheduler.n_tasks > 20


def test_a_cluster_that_does_not_answer_is_bad_input(command, model, monkeypatch):
    monkeypatch.setattr(options, "_SECONDS_TO_CONNECT", 0.2)
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{ours.getsockname()[1]}"
        assert "cannot reach the scheduler" in command("run", model, "--dask", address, exits=2)
