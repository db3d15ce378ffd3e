"""Overheads are measured from the gaps before tasks, and a recorded order of service is kept."""

import heapq
import random

import pytest
from pytest import approx

import issue_sim
from issue_sim.model import RecordedRun, Records, Task
from tests.fitting.records import S, fitted, instance, seconds, table, wall


def served(durations, slots, gap=0.0):
    """The start and the end of each task, when they are served in the order given."""
    free, times = [0.0] * slots, []
    for duration in durations:
        start = heapq.heappop(free) + gap
        times.append((start, start + duration))
        heapq.heappush(free, start + duration)
    return times


def overhead(fit, pool="default"):
    return seconds(fit.keys["ports"][pool].get("overhead", 0))


def test_time_lost_to_an_unknown_order_is_no_overhead(tmp_path):
    """The long task is listed first and was served last, so a replay is too short."""
    times = served([10] * 12 + [40], slots=4, gap=0.01)
    rows = [(f"step-{n}", *each, 4) for n, each in enumerate(reversed(times))]
    fit = fitted(table(tmp_path / "t.csv", rows, "task,start,end,pool size"))
    assert overhead(fit) == approx(0.01, abs=0.004)


def test_each_pool_has_its_own_overhead(tmp_path):
    rows = [
        (run, pool, pool, at, at + gap, at + gap + 60)
        for run, at in enumerate([0.0, 500.0, 900.0])
        for pool, gap in (("linux", 2), ("mac", 20))
    ]
    fit = fitted(table(tmp_path / "t.csv", rows, "run,task,pool,queued,start,end"))
    assert (overhead(fit, "linux"), overhead(fit, "mac")) == (2, 20)


def test_a_wait_behind_a_wide_task_is_no_overhead(tmp_path):
    rows = [("a", 3, 0.0, 0.0, 60.0), ("b", 4, 0.0, 60.0, 90.0), ("c", 1, 0.0, 90.0, 99.0)]
    path = table(
        tmp_path / "t.csv", [(*row, 4) for row in rows], "task,cpus,queued,start,end,pool size"
    )
    assert overhead(fitted(path)) == 0


@pytest.mark.parametrize(
    ("every", "expected", "note"), [(50, 2, "the long waits of 2 tasks"), (1, 900, "not recorded")]
)
def test_waits_with_no_visible_cause_are_pointed_out(tmp_path, every, expected, note):
    starts = [1_000.0 * run + (2 if run % every else 900) for run in range(100)]
    rows = [(run, "a", 1_000.0 * run, start, start + 60) for run, start in enumerate(starts)]
    fit = fitted(table(tmp_path / "t.csv", rows, "run,task,queued,start,end"))
    assert overhead(fit) == expected
    assert any(note in each for each in fit.notes)


def test_an_overhead_that_could_not_be_measured_says_so(tmp_path):
    assert any(
        "not measured" in note for note in fitted(instance(tmp_path / "i.json", 8, 60)).notes
    )


@pytest.mark.parametrize("slots", [2, 16])
def test_recorded_priorities_keep_their_order_at_other_sizes(monkeypatch, slots):
    chance = random.Random(0)
    durations = [chance.randint(1, 9) for _ in range(299)] + [150]
    tasks = [
        Task(f"cc-{n}", (), "jobs", took * S, 1, 0, None, int(at * S), int(end * S), priority=-n)
        for n, (took, (at, end)) in enumerate(zip(durations, served(durations, 4), strict=True))
    ]
    run = RecordedRun("build", "app", tasks[::-1], {"jobs": 4}, tasks[-1].ended_ns)
    monkeypatch.setattr(
        "issue_sim.fitting.records.reading.read_records", lambda *_: Records((run,))
    )
    assert wall(fitted("build.csv").model, jobs=slots) == served(durations, slots)[-1][1]


def test_a_backtest_says_which_sizes_it_has_tested(tmp_path):
    paths = [instance(tmp_path / f"{n}.json", 8, 60, cores) for n, cores in enumerate((4, 4, 8))]
    assert "only the size that it was fitted on" in issue_sim.backtest(paths[:2]).scope
    assert "the recorded sizes of cores" in issue_sim.backtest(paths).scope


def test_a_job_that_was_not_yet_eligible_did_not_wait_for_the_pool(tmp_path):
    header = "JobID|JobName|Partition|AllocCPUS|State|Submit|Eligible|Start|End"
    hours = [f"2024-05-06T0{hour}:00:00" for hour in range(4)]
    rows = [
        f"{n}|j{n}|p|2|COMPLETED|{hours[0]}|{hours[n]}|{hours[n]}|{hours[n + 1]}" for n in range(3)
    ]
    (path := tmp_path / "sacct.csv").write_text("\n".join([header, *rows]))
    fit = fitted(path)
    assert not fit.keys["ports"]["p"].keys() & {"slots", "overhead"}
    assert wall(fit.model) == 3 * 3_600


def test_nextflow_s_time_beyond_the_work_is_the_overhead(tmp_path):
    header = "task_id\tname\tstatus\tsubmit\tduration\trealtime"
    rows = [
        f"{n}\t{'xy'[n]}\tCOMPLETED\t2024-05-06 08:0{2 * n}:00.000\t2m\t1m 55s" for n in range(2)
    ]
    (path := tmp_path / "trace.tsv").write_text("\n".join([header, *rows]))
    fit = fitted(path)
    assert (overhead(fit), fit.agreement[0].recorded_mean, wall(fit.model)) == (5, 240, 240)
