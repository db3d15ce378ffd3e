"""Tables that are no CSV, sums of columns, and logs of requests."""

import json
import sqlite3
from datetime import datetime, timedelta

import pytest

import issue_sim
from issue_sim import InputError
from tests.engines.reading import (
    MINUTE,
    S,
    deps_of,
    noted,
    reasons,
    records_of,
    refusal,
    seconds,
    table,
    tasks,
)


def at(minutes):
    return datetime(2025, 6, 2, 1) + timedelta(minutes=minutes)


JOBS = [
    {"run": 1, "name": "a, b", "needs": [], "created": at(0), "start": at(1), "cpus": None},
    {"run": 1, "name": "c", "needs": ["a, b"], "created": at(0), "start": at(3), "cpus": 4},
    {"run": 2, "name": "c", "needs": None, "created": at(5), "start": None, "cpus": 2},
]
JOBS = [job | {"duration": timedelta(minutes=2)} for job in JOBS]


def check(source):
    first, second = records_of(source).runs
    assert deps_of(first) == {"a, b": set(), "c": {"a, b"}}
    assert (first.title, first.wall, second.start - first.start) == ("1", 5 * MINUTE, 5 * MINUTE)
    assert [task.claim for task in (*first.tasks, *second.tasks)] == [1, 4, 2]


def test_any_iterable_of_mappings_is_a_table():
    check(JOBS)
    check(iter(JOBS))
    assert issue_sim.fit(JOBS, replications=1).runs == 2


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_a_frame_is_a_table(library):
    frame = pytest.importorskip(library).DataFrame(JOBS)
    check(frame)
    check(frame.set_index("created") if library == "pandas" else frame.lazy())


def test_a_cursor_of_rows_is_a_table():
    database = sqlite3.connect(":memory:")
    database.row_factory = sqlite3.Row
    assert seconds(records_of(database.execute("select 1.5 as seconds"))) == [1.5]
    database.close()


def test_json_is_read_in_each_way_that_it_is_saved(save, tmp_path):
    def dumped(value):
        return json.dumps(value, default=str)

    check(save("\n\n".join(map(dumped, JOBS)), name="lines.jsonl"))
    check(save(dumped(JOBS), name="array.json"))
    check(save(dumped(JOBS[:1]) + "[]" + dumped(JOBS[1:]), name="pages.json"))
    check(save(dumped([JOBS[:1], JOBS[1:]]), name="slurped.json"))
    for key in ("jobs", "task_instances"):
        check(save(dumped({key: JOBS, "total": 3}), name="wrapped.json"))
    (tmp_path / "pages").mkdir()
    for number, page in enumerate((JOBS[:1], JOBS[1:])):
        save(dumped(page), name=f"pages/{number}.json")
    check(tmp_path / "pages")


def test_a_field_may_first_appear_late():
    rows = [{"arrival": n, "seconds": 1} for n in range(2_001)]
    rows[-1]["pool"] = "gpu"
    assert [task.pool for task in tasks(records_of(rows))[-2:]] == ["default", "gpu"]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ([], "no recorded runs"),
        ([{"seconds": 1}, 7], "row 2: expected an object"),
        ({"seconds": [1]}, "expected paths, traces, rows or a frame"),
        ([{"seconds": "12:30"}], "row 1, column 'seconds'"),
        ([{"name": "a\0", "seconds": 1}], "NUL"),
        ("jobs.parquet", "give the frame to issue_sim.load"),
    ],
)
def test_what_is_no_table_is_refused(source, cause):
    assert cause in refusal(source)


def test_gitlabs_jobs_are_read_as_its_api_gives_them():
    def job(number, name, stage, start, end, status="success"):
        return {
            "id": number,
            "name": name,
            "stage": stage,
            "status": status,
            "created_at": f"{at(0).isoformat()}Z",
            "started_at": f"{at(start).isoformat()}Z",
            "finished_at": f"{at(end).isoformat()}Z",
            "duration": 60.0 * (end - start),
            "queued_duration": 0.0,
            "tag_list": ["docker"],
            "commit": {"id": "0ff3", "created_at": "2025-06-01T10:00:00+01:00"},
            "pipeline": {"id": 6, "status": "failed"},
            "runner": {"id": 32, "name": None} if status == "success" else None,
            "user": {"name": "Administrator"},
        }

    records = records_of([job(1, "make", "build", 0, 4), job(2, "unit", "test", 4, 6, "canceled")])
    [run] = records.runs
    assert (run.title, deps_of(run)) == ("6", {"make": set(), "unit": {"make"}})
    assert (seconds(records), list(records.pools)) == ([240, 120], ["docker"])


def test_buildkites_builds_are_read_as_its_api_gives_them():
    def job(name, *times, state="passed", kind="script"):
        keys = ("created_at", "runnable_at", "started_at", "finished_at")
        moments = {key: at(time) for key, time in zip(keys, (0, *times), strict=False)}
        queue = ["queue=linux"]
        return {"type": kind, "name": name, "state": state, "agent_query_rules": queue, **moments}

    jobs = [
        job("make", 0, 0, 4),
        {"type": "waiter"},
        job("unit", 4, 4, 7),
        job("lint", 4, 7, 8),
        job("docs", state="broken"),
        job("deploy", 8, 8, 30, kind="trigger"),
    ]
    builds = [{"id": "f62a", "state": "passed", "pipeline": {"name": "shop"}, "jobs": jobs}]
    [run] = records_of(builds).runs
    assert run.workload == "shop"
    assert deps_of(run) == {"make": set(), "unit": {"make"}, "lint": {"make"}}
    model = issue_sim.load(builds)
    walls = [next(iter(issue_sim.simulate(model.with_slots({"queue=linux": n})))) for n in (1, 2)]
    assert [trace.wall_ns for trace in walls] == [8 * MINUTE, 7 * MINUTE]


def test_an_unused_column_that_would_explain_the_waits_is_named(read):
    rows = [(at(n), at(n + 9), at(n + 10), at(n + 11), at(n + 12)) for n in range(3)]
    text = table(("created", "approved", "start", "end", "updated"), *rows)
    assert noted(read(text), "'approved' is not used, but would explain 90% of the waits")
    assert not noted(read(text), "'updated'")
    assert not noted(read(text, columns={"eligible": "approved"}), "is not used")


SWF = """\
; MaxNodes: 16
; MaxProcs: 64 (32 32)
; UnixStartTime: 1000000000
  1   0  10 100  8 -1 -1  8 -1 -1  1  3 -1 -1  1  1 -1 -1
  2   0  -1  50 -1 -1 -1  4 -1 -1  0  3 -1 -1  2  2 -1 -1
  3  20  30  -1 -1 -1 -1  2 -1 -1  5  4 -1 -1  1  1 -1 -1
  4  30   5  60  1 -1 -1  1 -1 -1  5  4 -1 -1  1  1 -1 -1
  5  40   0 9.5  1 -1 -1  1 -1 -1  1  4 -1 -1  1  1 -1 -1
  5  40   0   4  1 -1 -1  1 -1 -1  2  4 -1 -1  1  1 -1 -1
  5  -1   7 5.5  1 -1 -1  1 -1 -1  3  4 -1 -1  1  1 -1 -1
  6  50   1  -1  8 -1 -1  8 -1 -1 -1  4 -1 -1  1  1 -1 -1
  7  60
"""


def test_the_standard_workload_format_is_read(read):
    records = read(SWF, "log.swf", columns={"key": "user"})
    assert [
        (run.start / S - 1e9, run.key, task.started, task.duration / S, task.claim, task.ending)
        for run in records.runs
        for task in run.tasks
    ] == [
        (0, "3", 10 * S, 100, 8, "finished"),
        (0, "3", None, 50, 4, "failed"),
        (20, "4", None, 0, 2, "gave_up"),
        (30, "4", 5 * S, 60, 1, "cancelled"),
        (40, "4", 0, 9.5, 1, "finished"),
    ]
    assert {name: (p.slots, p.slot) for name, p in records.pools.items()} == {
        "default": (64, "CPU")
    }
    assert sorted(reasons(records).values()) == [(9, 10), (11,), (12,)]
    assert list(read(SWF, "log.swf", columns={"pool": "partition"}).pools) == ["1", "2"]


REQUESTS = "At,Request tokens,out-tokens,latency_ms,who\n1500,1000,10,250,x\n1500,200,0,50,y\n"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0.002*Request tokens + 0.03*out-tokens", [2.3, 0.4]),
        ("request_tokens*2e-3+.5", [2.5, 0.9]),
        ("Request tokens/1000-0.01*out-tokens", [0.9, 0.2]),
        ("latency_ms+1", [1.25, 1.05]),
        ("0.001*latency_ms", [0.25, 0.05]),
        ("3", [3, 3]),
    ],
)
def test_a_numeric_role_may_be_a_sum(read, text, expected):
    records = read(REQUESTS, columns={"duration": text, "queued": "0.001*At", "key": "who"})
    assert {run.key: (run.start, run.tasks[0].duration / S) for run in records.runs} == {
        key: (1.5 * S, duration) for key, duration in zip("xy", expected, strict=True)
    }


def test_a_sum_may_move_a_date(read):
    columns = {"queued": "logged-0.001*took", "duration": "0.001*took"}
    [run] = read(f"logged,took\n{at(1)},60000\n", columns=columns).runs
    assert run.start == read(f"timestamp,seconds\n{at(0)},1\n").runs[0].start


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"duration": "2*Request tokenz"}, "--column duration: .* mean 'Request tokens'"),
        ({"duration": "At*At"}, "no sum of columns times numbers"),
        ({"duration": "At/0"}, "no sum of columns times numbers"),
        ({"duration": "2**At"}, "no sum of columns times numbers"),
        ({"duration": "__import__('os')"}, "no sum of columns times numbers"),
        ({"duration": "1-At"}, "the sum is negative"),
        ({"duration": "2*who"}, "column 'who': 'x' is no number"),
        ({"duration": "At", "pool": "2*At"}, "--column pool: unknown column"),
        ({"duration": "At", "slots": "gres/gpu"}, "no AllocTRES"),
        ({"duration": "At", "run": "At", "key": "who"}, "a run has one key"),
    ],
)
def test_a_bad_sum_or_key_is_refused(read, columns, cause):
    with pytest.raises(InputError, match=cause):
        read(REQUESTS, columns=columns)


def test_a_request_spends(read):
    columns = {"duration": "1", "queued": "At", "spend.tokens": "Request tokens+out-tokens"}
    spends = [task.spend["tokens"] for task in tasks(read(REQUESTS, columns=columns))]
    assert sorted(spends) == [200, 1010]


def test_several_files_are_one_history(save):
    days = [save(f"submitted,seconds\n{at(n)},60\n,x\n", name=f"{n}.csv") for n in (0, 9)]
    records = records_of([*days, days[0]])
    assert records.runs[1].start - records.runs[0].start == 9 * MINUTE
    assert noted(records, "9.csv: 1 row left out") and seconds(records) == [60, 60]
    assert "A model cannot" in refusal([days[0], save("[ops.a]\nduration = 1", name="m.toml")])


def test_a_job_in_two_exports_that_overlap_counts_once(save):
    def export(name, *ids):
        return save(table(("id", "submitted", "seconds"), *((n, at(n), n) for n in ids)), name=name)

    records = records_of([export("may.csv", 1, 2), export("june.csv", 2, 3), export("x.csv", 3)])
    assert seconds(records) == [1, 2, 3]
    assert noted(records, "Runs in two files, which count once: 2")


def test_a_file_counts_once_beside_its_folder(save, tmp_path):
    assert seconds(records_of([tmp_path, save("seconds\n5\n")])) == [5]
