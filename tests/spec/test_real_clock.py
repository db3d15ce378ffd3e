"""No false alarm on what the real runtime records, however late its timers are."""

import asyncio
import subprocess
import sys

import pytest

from issue_spec import check_traces, read_traces
from tests.shared_data import ROOT
from tests.spec.service import RUNS, record


def count_runs(traces):
    """One whose caller is cancelled just as it succeeds is recorded again when undone (M6)."""
    return len({(trace.started_ns, repr(trace.ops)) for trace in traces if not trace.inside})


def situations(traces):
    ops = [op for trace in traces for op in trace.ops.values()]
    attempts = [attempt for op in ops for attempt in op.attempts if attempt.issued_ns is not None]
    ports = [port for trace in traces for port in trace.ports.values()]
    return {
        "a wait": any(attempt.issued_ns > attempt.queued_ns for attempt in attempts),
        "a retry": any(attempt.backoff_until_ns for attempt in attempts),
        "a correction": any(attempt.corrections for attempt in attempts),
        "a resize": any(it.slots != port.slots for port in ports for it in port.changes),
        "a hold": any(it.held_until_ns for port in ports for it in port.changes),
        "a pause": any(trace.pauses for trace in traces),
        "an effect": any(trace.effects for trace in traces),
        "a fan-out": any(op.parent for op in ops),
        "a group": any(attempt.group for attempt in attempts),
        "several ports": any(op.other_ports and op.attempts for op in ops),
        "a skip": any(op.skipped for op in ops),
        "an undo under a policy": any(it.undo_attempts for run in traces for it in run.effects),
    }


@pytest.mark.parametrize("loop", ["asyncio", "uvloop"])
def test_a_busy_service_breaks_no_law_in_whole_or_in_part(loop, tmp_path):
    run = asyncio.run if loop == "asyncio" else pytest.importorskip(loop).run
    for seed in range(6):
        record(tmp_path / "runs.jsonl", seed, run)
    traces = read_traces(tmp_path / "runs.jsonl")
    assert count_runs(traces) == 6 * RUNS
    assert {trace.clock for trace in traces} == {"real"}
    assert [name for name, met in situations(traces).items() if not met] == []
    assert check_traces(traces, complete=True) == []
    for part in (traces[::2], traces[7:33], traces[::-3]):
        assert check_traces(part) == []


def test_processes_that_share_a_file_and_their_ports_names_break_no_law(tmp_path):
    path = tmp_path / "runs.jsonl"
    command = [sys.executable, "-m", "tests.spec.service", path]
    processes = [subprocess.Popen([*command, str(seed)], cwd=ROOT) for seed in range(3)]
    assert [process.wait() for process in processes] == [0, 0, 0]
    traces = read_traces(path)
    assert count_runs(traces) == 3 * RUNS
    assert len({trace.ports["llm"].id for trace in traces if "llm" in trace.ports}) == 3
    assert check_traces(traces, complete=True) == []
