"""Trace files that hold one run twice, or the runs of several virtual clocks."""

import asyncio
from dataclasses import replace

import pytest

import issue_runtime as issue
import issue_sim
from issue_spec import read_traces
from tests.fitting.records import fitted, op, seconds, simulated


def recorded(path, *programs):
    """Each program on a virtual clock of its own."""
    recorder = issue.record_to(path)
    with issue.observe(recorder):
        for program in programs:
            issue.testing.run(program)
    recorder.flush()
    return read_traces(path)


class Participant:
    prepare = commit = staticmethod(lambda *_: None)

    def __init__(self, undo_fails):
        self.undo_fails = undo_fails

    async def compensate(self, *_):
        await issue.testing.sleep(5)
        if self.undo_fails:
            raise OSError


def one_of_four_is_recalled(how="participant", undo_fails=False):
    participant = Participant(undo_fails)

    async def work(ctx):
        await issue.testing.sleep(1)
        if how == "participant":
            ctx.request(participant, None)

    async def call(at, recalled):
        def cancel_at_the_end(event):
            if recalled and isinstance(event, issue.RunEnded):
                caller.cancel()

        caller = asyncio.current_task()
        await issue.testing.sleep(at)
        undo = participant.compensate if how == "undo" else None
        graph = {"a": issue.op(work, port=issue.OPEN, undo=undo)}
        await issue.retire(graph, observers=[cancel_at_the_end])

    async def main():
        await asyncio.wait([asyncio.create_task(call(at, at == 1)) for at in range(4)])

    return main


@pytest.mark.parametrize("clock", ["real", "virtual"])
@pytest.mark.parametrize("how", ["participant", "undo"])
@pytest.mark.parametrize(("undo_fails", "status"), [(False, "aborted"), (True, "failed")])
def test_a_recalled_run_counts_once_and_as_undone(tmp_path, clock, how, undo_fails, status):
    traces = recorded(tmp_path / "t.jsonl", one_of_four_is_recalled(how, undo_fails))
    traces = [replace(trace, clock=clock) for trace in traces]
    assert [trace.status for trace in traces] == [*["succeeded"] * 4, status]
    report = issue_sim.report(traces)
    assert (report.runs, report.shares[status], report.wall.max) == (4, 0.25, 6)
    [agreement] = fitted(traces).agreement
    assert (agreement.runs, agreement.recorded_succeeded) == (4, 0.75)


def agent(slots, delay, think):
    """An op that waits, and then starts two runs, one after the other."""

    async def main():
        llm, agents = issue.Port(slots, name="llm"), issue.Port(slots, name="agents")

        async def work(ctx):
            await issue.testing.sleep(think)
            for _ in range(2):
                await issue.retire({"call": issue.op(lambda _: issue.testing.sleep(3), port=llm)})

        await issue.testing.sleep(delay)
        await issue.retire({"agent": issue.op(work, port=agents)})

    return main


@pytest.mark.parametrize("outer_first", [False, True])
@pytest.mark.parametrize("slots", [1, 8])
@pytest.mark.parametrize(("delay", "think"), [(0, 0), (0, 2), (5, 2)])
def test_nested_runs_stay_with_the_run_of_their_own_clock(
    tmp_path, outer_first, slots, delay, think
):
    traces = recorded(tmp_path / "t.jsonl", *[agent(slots, delay, think)] * 3)
    if outer_first:
        traces = [traces[clock + n] for clock in (0, 3, 6) for n in (2, 0, 1)]
    fit = fitted(traces)
    keys = fit.keys["workloads"]["recorded"]["ops"]["agent"]
    assert (fit.runs, keys["turns"], seconds(keys["duration"])) == (3, 2, think)
    report = issue_sim.report(traces)
    assert report.ports["llm"].peak == 1
    assert "6 runs that started inside ops" in report.notes[-1]


def test_a_run_is_not_taken_to_be_inside_one_of_another_file(tmp_path):
    files = [tmp_path / "inner.jsonl", tmp_path / "whole.jsonl"]
    for file in files:
        recorded(file, agent(1, 0, 0))
    files[0].write_text(files[0].read_text().splitlines()[0])
    fit = fitted(files)
    assert [each.turns.value for each in fit.model.ops() if each.run] == [2]
    assert "Taken to arrive alone: 1 run inside unrecorded ones." in fit.notes


def test_clocks_whose_first_run_comes_late_do_not_overfill_a_port():
    arrivals = {"rate": 0.5, "runs": 30}
    clocks = [simulated({"a": op()}, 1, seed, arrivals=arrivals) for seed in range(3)]
    report = issue_sim.report(trace for traces in clocks for trace in traces)
    assert (report.runs, report.ports["p"].peak, report.overloaded) == (90, 1, False)


def test_a_burst_that_was_recorded_twice_keeps_its_queue(tmp_path):
    async def burst():
        llm = issue.Port(1, name="llm")

        async def work(ctx):
            await issue.retire({"call": issue.op(lambda _: issue.testing.sleep(3), port=llm)})

        graphs = [{"agent": issue.op(work, port=issue.OPEN)} for _ in range(3)]
        await asyncio.gather(*map(issue.retire, graphs))

    model = issue_sim.load(recorded(tmp_path / "t.jsonl", burst, burst))
    walls = [trace.wall_ns / 1e9 for trace in issue_sim.simulate(model) if not trace.inside]
    assert sorted(walls) == [3, 3, 6, 6, 9, 9]
