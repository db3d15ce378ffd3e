from datetime import datetime, timedelta
from random import Random

import pytest

from issue_sim import InputError
from issue_sim.inputs.loading import read_history
from issue_sim.inputs.tables import links as linking
from issue_sim.inputs.tables import sheet
from tests.engines.reading import S, deps_of, reasons, records_of, seconds, table, tasks

CLEAN = 'task,duration,deps,pool\na,1.5,,cpu\ncafé,1440,a,cpu\nc,2,"a,café",gpu\n'


def shape(run):
    return sorted((task.name, task.duration / S, task.deps, task.pool) for task in run.tasks)


SAME_AS_CLEAN = {
    "clean": CLEAN,
    "windows": "\N{ZERO WIDTH NO-BREAK SPACE}" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t").replace("a\tcafé", "a,café"),
    "spaces": CLEAN.replace(",", ", "),
    "title": f'Nightly "build" report\nName,nightly\n\n{CLEAN}',
    "fence": f"```csv\n{CLEAN}```\n",
    "empty rows": CLEAN.replace("\n", "\n,,,\n  \n"),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "headers": CLEAN.replace("task,duration,deps,pool", "Job Name ,runtimeInSeconds,NEEDS,runs-on"),
    "split accent": CLEAN.replace("é", "e\N{COMBINING ACUTE ACCENT}", 1),
    "letter case": CLEAN.replace("a,cpu", "A,CPU"),
    "german": "sep=;\ntask;duration;deps;pool\na;1,5;;cpu\ncafé;1.440;a;cpu\nc;2;a,café;gpu\n",
    "french": CLEAN.replace("1.5", '"1,5"').replace("1440", "1\N{NARROW NO-BREAK SPACE}440"),
    "thousands": CLEAN.replace("1440", '"1,440"'),
    "units in cells": CLEAN.replace("1.5", "1500 ms").replace("1440", "0:24:00"),
    "unit in header": CLEAN.replace("duration", "Duration (ms)")
    .replace("1.5", "1500")
    .replace("1440", "1.44e6")
    .replace(",2,", ",2000,"),
    "row of units": "task,duration,deps,pool\n,[min],,\n"
    "a,0.025,,cpu\ncafé,24,a,cpu\nc,2s,a|café,gpu",
    "dashes for units": CLEAN.replace("pool\n", "pool\n,-,,-\n"),
    "minutes and seconds": CLEAN.replace("duration", "duration (m:ss)")
    .replace("1.5", "0:01.5")
    .replace("1440", "24:00")
    .replace(",2,", ",0:02,"),
    "python list": CLEAN.replace("a,café", "['a', 'café']").replace(",,", ",[],"),
    "a column of yes and no": CLEAN.replace("pool\n", "pool,Completed\n").replace("u\n", "u,yes\n"),
    "facts above": f"Job,nightly,Duration,25 min\n{CLEAN}",
    "no deps": CLEAN.replace(",,", ",None,"),
    "unquoted deps": "pool,task,duration,deps\ncpu,a,1.5\ncpu,café,1440,a\ngpu,c,2,a,café\n",
    "deps by id": "ID,Name,Duration,Predecessors,Pool\n"
    "1,a,1.5,,cpu\n2,café,1440,1,cpu\n3,c,2,1 2,gpu",
}


@pytest.mark.parametrize("text", SAME_AS_CLEAN.values(), ids=SAME_AS_CLEAN)
def test_a_table_as_people_save_it_reads_as_the_clean_one(read, text):
    records = read(text)
    assert shape(records.runs[0]) == [
        ("a", 1.5, set(), "cpu"),
        ("c", 2, {"a", "café"}, "gpu"),
        ("café", 1440, {"a"}, "cpu"),
    ]
    assert not reasons(records)


START = datetime(2024, 2, 28, 23, 59, 30)
START_UNIX = 1_709_164_770


@pytest.mark.parametrize(
    ("spelling", "hours_ahead"),
    [
        ("%Y-%m-%dT%H:%M:%SZ", 0),
        ("%Y-%m-%d %H:%M:%S.%f+02:00", 2),
        ("%Y-%m-%d %H:%M:%S UTC", 0),
        ("%Y-%m-%d, %H:%M:%S CET", 1),
        ("%Y/%m/%d %H:%M:%S", 0),
        ("%d/%m/%Y %H:%M:%S", 0),
        ("%m/%d/%y %I:%M:%S %p", 0),
        ("%d.%m.%Y %H:%M:%S", 0),
        ("%d-%b-%Y %H:%M:%S", 0),
        ("%B %d, %Y %I:%M:%S %p", 0),
        ("%a %b %d %Y %H:%M:%S GMT+0100 (Central European Time)", 1),
        ("%Y%m%dT%H%M%S-0500", -5),
        ("%Y%m%d%H%M%S", 0),
    ],
)
def test_dates_are_read_in_any_spelling(read, spelling, hours_ahead):
    start = START + timedelta(hours=hours_ahead)
    times = [moment.strftime(spelling) for moment in (start, start + timedelta(seconds=90))]
    [run] = read(table(["name", "start", "end"], ["a", *times])).runs
    assert (run.start, run.wall) == (START_UNIX * S, 90 * S)


@pytest.mark.parametrize(
    ("unit", "start", "end"),
    [
        ("", START_UNIX, START_UNIX + 90),
        ("", START_UNIX * 1000, (START_UNIX + 90) * 1000),
        ("", 0.5, 90.5),
        ("", "9:59", "10:00:30"),
        ("", "11:59 AM", "12:00:30 PM"),
        ("", "23:59:00", "24:00:30"),
        (" (min)", 2, 3.5),
        (" (ms)", 20_101_101, 20_191_101),
        (" (s)", 45_000, 45_090),
        (" (m:ss)", "0:10", "1:40"),
        (" (days)", 45_365.5, 45_365.501041667),
    ],
)
def test_times_need_no_dates(read, unit, start, end):
    records = read(table(["name", f"start{unit}", f"end{unit}"], ["a", start, end]))
    assert seconds(records) == pytest.approx([90], abs=1e-3)


def test_a_word_above_the_times_does_not_hide_their_unit(read):
    text = f"name,start,end\na,soon,later\nb,{START_UNIX}000,{START_UNIX + 9}000\n"
    assert seconds(read(text)) == [9]


def test_an_unclear_date_order_is_asked_for(read):
    text = "name,start,end\na,01/02/2024 10:00,02/02/2024 10:00\n"
    with pytest.raises(InputError, match=r"line 2, column 'start'.* --date-order dmy or --date"):
        read(text)
    assert seconds(read(text, date_order="dmy")) == [86_400]
    assert seconds(read(text, date_order="mdy")) == [31 * 86_400]
    assert seconds(read(text + "b,13/02/2024 10:00,13/02/2024 10:01\n")) == [86_400, 60]
    assert "read as dmy" in read(text.replace("02/02", "01/02")).notes[0]


def test_airflows_export_is_read(read):
    records = read(
        "task_id,dag_id,run_id,start_date,end_date,duration,state,job_id,pool,pool_slots,queue,"
        "queued_dttm\n"
        "pull,etl,r1,2024-03-01 00:00:05+00,2024-03-01 00:00:15+00,10.2,success,7,db,2,default,"
        "2024-03-01 00:00:01+00\n"
        "push,etl,r1,,,,upstream_failed,,db,1,default,\n"
        "pull,etl,r2,2024-03-02 00:00:00+00,2024-03-02 00:00:03+00,3,failed,8,db,2,default,\n"
    )
    first, second = records.runs
    assert (first.workload, first.title, first.wall) == ("etl", "r1", 14 * S)
    assert shape(first) == [("pull", 10.2, set(), "db")]
    assert (first.tasks[0].claim, first.tasks[0].started) == (2, 4 * S)
    assert second.tasks[0].ending == "failed"
    assert reasons(records) == {"the status is upstream failed": (3,)}


def test_githubs_export_is_read(read):
    def job(attempt, conclusion, name, *minutes):
        times = [f"2024-03-01T10:{minute:02}:00Z" for minute in minutes]
        return [77, attempt, "CI", "completed", conclusion, *times, name, '["ubuntu-latest"]']

    header = "run_id run_attempt workflow_name status conclusion created_at started_at completed_at"
    records = read(
        table(
            [*header.split(), "name", "labels"],
            job(1, "failure", "test (linux, 3.12)", 0, 1, 5),
            job(1, "skipped", "deploy", 5, 5, 5),
            job(2, "success", "test (linux, 3.12)", 10, 12, 15),
        )
    )
    assert [(run.title, run.wall // S) for run in records.runs] == [
        ("77", 300),
        ("77 (attempt 2)", 300),
    ]
    assert shape(records.runs[1]) == [("test (linux, 3.12)", 180, set(), "ubuntu-latest")]
    assert reasons(records) == {"the status is skipped": (3,)}


def test_gitlab_jobs_wait_for_their_stage_and_a_retry_for_its_failure(read):
    records = read(
        "id,pipeline.id,name,stage,status,started_at,finished_at,queued_duration,tag_list\n"
        "4,9,unit,test,success,2024-03-01T10:03:00Z,2024-03-01T10:04:00Z,1,docker\n"
        "3,9,unit,test,failed,2024-03-01T10:02:00Z,2024-03-01T10:02:30Z,1,docker\n"
        "2,9,lint,test,success,2024-03-01T10:00:30Z,2024-03-01T10:00:40Z,1,docker\n"
        "1,9,build,build,success,2024-03-01T10:00:00Z,2024-03-01T10:01:00Z,2.5,docker\n"
    )
    [run] = records.runs
    assert deps_of(run) == {
        "build": set(),
        "lint": set(),
        "unit": {"build"},
        "unit~2": {"build", "unit"},
    }
    assert run.wall == 242.5 * S
    assert "wait for the stage before" in records.notes[0]


@pytest.mark.parametrize("job_id", ["JobID", "JobIDRaw", "job_id"])
def test_slurms_export_is_read(read, job_id):
    day = "2024-03-14T10:00:00|2024-03-14T10:00:05"
    records = read(
        f"{job_id}|JobName|Partition|AllocCPUS|State|Submit|Start|Elapsed|\n"
        f"7_1|align|cpu|8|COMPLETED|{day}|01:00:00|\n"
        f"7_1.batch|batch||8|COMPLETED|{day}|01:00:00|\n"
        f"7_1.0|bwa||8|COMPLETED|{day}|00:59:00|\n"
        f"8|train|gpu|4|TIMEOUT|{day}|1-02:00:00|\n"
    )
    assert [(t.name, t.pool, t.claim, t.ending, t.ended / S) for t in tasks(records)] == [
        ("train", "gpu", 4, "failed", 93_605),
        ("align", "cpu", 8, "finished", 3_605),
    ]
    assert reasons(records) == {"a step of a job that has its own row": (3, 4)}


def test_a_spreadsheets_outline_numbers_are_no_job_steps(read):
    assert seconds(read("ID,job,duration\n1,a,1\n1.1,b,2\n")) == [1, 2]


@pytest.mark.parametrize("header", ["% Complete", "Completed (%)"])
def test_progress_is_no_end_time(read, header):
    [run] = read(f"task,duration,{header}\na,1,100%\nb,2,50\n").runs
    assert [task.ended for task in run.tasks] == [None, None]


def test_nextflow_work_is_taken_without_its_wait(read):
    records = read("name\tstatus\tduration\trealtime\na\tCOMPLETED\t9m\t1m 2s\nb\tCACHED\t5s\t1s\n")
    assert seconds(records) == [62]


@pytest.mark.parametrize(("created", "all_attempts"), [("created_at", False), ("other", True)])
def test_jobs_that_github_carries_over_to_a_rerun_are_left_out(read, created, all_attempts):
    rows = [
        (2, "build", "15:00", "11:00", "11:04"),
        (2, "test", "15:00", "15:00", "15:06"),
        *[(1, "build", "11:00", "11:00", "11:04")] * all_attempts,
    ]
    records = read(
        table(
            ("run_id", "run_attempt", "name", created, "started_at", "completed_at"),
            *((9, *row[:2], *(f"2024-03-14T{time}:00Z" for time in row[2:])) for row in rows),
        )
    )
    assert records.runs[-1].wall == 360 * S
    assert reasons(records) == {"carried over from an earlier attempt of the run": (2,)}


def test_a_mapped_task_is_no_retry_of_its_failed_sibling(read):
    text = "task_id,map_index,start,end,state\nt,0,0,1,failed\nt,1,1,2,success\nt,0,2,3,success\n"
    assert [task.deps for task in read(text).runs[0].tasks] == [set(), set(), {"t"}]


def test_a_dep_on_a_matrix_waits_for_each_of_its_jobs(read):
    rows = 'job,needs,duration\n"test (a, 1)",,1\ntest (b),,1\nship,test,1\n'
    assert deps_of(read(rows).runs[0])["ship"] == {"test (a, 1)", "test (b)"}
    assert deps_of(read(rows + "test,,1\n").runs[0])["ship"] == {"test"}


@pytest.mark.parametrize(
    "text",
    [
        "task,Start Date,Start Time,End Date,End Time\n"
        "a,3/14/24,11:00 PM,3/15/24,12:00 AM\nb,3/15/24,11:00 PM,3/16/24,12:00 AM\n",
        "Date,task,start,end\n14 Mar 2024,a,10:00,11:00\n15 Mar 2024,b,10:00,11:00\n",
        "date,task,start,end\n2024-03-14 00:00,a,10:00,11:00\n2024-03-15 00:00,b,10:00,11:00\n",
    ],
)
def test_a_time_of_day_takes_the_date_beside_it(read, text):
    records = read(text)
    assert seconds(records) == [3600, 3600]
    assert records.runs[0].wall == 25 * 3600 * S


def test_a_job_that_is_listed_twice_counts_once(read):
    records = read("id,name,start,end\n1,a,0,5\n2,a,0,5\n1,a,0,5\n")
    assert reasons(records) == {"the same job again": (4,)}
    assert seconds(read("name,start,end\na,0,5\na,0,5\n")) == [5, 5]


def test_times_of_day_that_pass_midnight_need_dates(read):
    with pytest.raises(InputError, match=r"line 3.*midnight"):
        read("task,deps,start,end\na,,11:30 PM,11:50 PM\nb,a,12:20 AM,12:50 AM\n")


def test_every_row_is_used_or_reported(read):
    records = read(
        "name,start,end,status\n"
        "good,1,2,\n"
        "backwards,5,4,\n"
        "skipped,1,1,Skipped\n"
        "cut,1,,canceled\n"
        "unfinished,1,n/a,\n"
        ",,2,\n"
        "garbled,soon,2,\n"
        "wide,1,2,,3\n"
        "name,start,end,status\n"
        "Total,,,\n"
        "backwards too,5,4,\n"
    )
    assert seconds(records) == [1]
    assert reasons(records) == {
        "the end is before the start": (3, 12),
        "the status is skipped": (4,),
        "the status is canceled": (5,),
        "no duration, nor a start and an end": (6,),
        "no name": (7,),
        "column 'start': 'soon' is no time; write one like 2024-03-14 10:00:05": (8,),
        "more cells than the header has": (9,),
        "a row of totals": (11,),
    }
    assert "(lines 3, 12); the work of 2 is unknown." in " ".join(records.notes)


def test_order_survives_a_row_that_is_left_out(read):
    [run] = read("name,duration,deps\na,1,\nb,,a;c\nc,,b\nd,1,c\n").runs
    assert run.tasks[1].deps == {"a"}


def test_a_dep_on_a_repeated_name_waits_for_each_of_its_rows(read):
    names = ["test (linux, 3.12)", "shard", "shard"]
    rows = [[name, 1, ""] for name in names]
    [run] = read(table(["name", "seconds", "deps"], *rows, ["z", 1, ", ".join(names[:2])])).runs
    assert run.tasks[-1].deps == {"test (linux, 3.12)", "shard", "shard~2"}


def test_a_dep_that_only_other_runs_have_is_noted(read):
    records = read("run,name,duration,deps\n1,a,1,\n1,b,1,a\n2,b,1,a\n")
    assert records.runs[1].tasks[0].deps == set()
    assert "first on line 4" in records.notes[0]


def test_one_task_may_have_thousands_of_deps(read, monkeypatch):
    names = [f"a rather long name for a shard of the work {n}" for n in range(4_000)]
    rows = [[name, 1, ""] for name in names]
    text = table(["name", "duration", "deps"], *rows, ["z", 1, ";".join(names)])
    assert read(text).runs[0].tasks[-1].deps == set(names)
    monkeypatch.setattr(linking, "MAX_DEPS", 3_999)
    with pytest.raises(InputError, match="more deps than the limit"):
        read(text)


def test_bare_durations_in_another_unit_give_way_to_the_times(read):
    text = "name,duration,start,end\na,2,10:00:00,10:02:00\nb,5,10:00:00,10:05:00\n"
    assert seconds(read(text)) == [120, 300]
    assert "start and end times were used" in read(text).notes[0]
    assert seconds(read(text.replace("duration", "duration (s)"))) == [2, 5]


def test_durations_are_finer_than_times_cut_to_the_minute(read):
    assert seconds(read("name,duration,start,end\na,95,10:00,10:01\n")) == [95]


@pytest.mark.parametrize("queued", ["2024-03-01 09:59:30", "30", "0:00:30"])
def test_queued_time_is_a_time_or_a_wait(read, queued):
    [run] = read(f"name,queued time,start,duration\na,{queued},2024-03-01 10:00:00,5\n").runs
    assert (run.tasks[0].queued, run.tasks[0].started, run.wall) == (0, 30 * S, 35 * S)


def test_flags_name_columns_and_the_encoding(save):
    path = save("Tâche;Durée (min);name\nvérifier;1,5;Léa\n", "cp1252")
    columns = {"name": "tâche", "duration": "Durée (min)"}
    [run] = records_of(path, encoding="cp1252", columns=columns).runs
    assert shape(run) == [("vérifier", 90, set(), "default")]


def test_an_empty_header_switches_a_role_off(read):
    assert seconds(read("name,duration,status\na,1,pending\n", columns={"status": ""})) == [1]


@pytest.mark.parametrize("cell", ["1234", "1,234", "1 234", "1234.0", "1.234e3"])
def test_a_whole_number_is_read_in_any_locale(read, cell):
    [run] = read(table(["name", "duration", "input bytes"], ["a", 1, cell])).runs
    assert run.tasks[0].input_bytes == 1234


BAD_TABLES = [
    ("name,start\na,1\n", "headers are 'name', 'start'. Name it with --column duration=HEADER"),
    ("timestamp,duration\n5,1\n", "'timestamp': its numbers have no unit; add --column 'queued="),
    ("name,start,end\na,2024-01-01 10:00,11:00\n", "only one of 'start' and 'end' has dates"),
    ("name,start,seconds\na,2024-01-01 10:00,1\nb,11:00,1\n", "line 3, column 'start'.*no date"),
    ("name,duration,Duration\na,1,2\n", "two columns are headed 'duration'"),
    ("name,duration\n", "no rows under the header"),
    ("name,duration\na,-1\n", "no row can be used. 1 row left out: .* negative"),
    ('name,duration\na,1\n"b,2\nc,3\n', "line 3: not valid CSV"),
    ('name,duration\na,"1,234"\n', "line 2, column 'duration': .* decimals or thousands"),
    ("name,duration,cpus\na,1,1.234\n", "line 2, column 'cpus': .* decimals or thousands"),
    ("name,duration\na,12:30\n", "could be h:mm or m:ss"),
    ("name,start,end\na,45365.5,45365.6\n", "serial date"),
    ("name,start,end\na,13/01/2024,01/14/2024\n", "in another order"),
    ("name,start,end\na,2024-01-01T10:00Z,2024-01-01T12:00\n", "time zones"),
    ("name,start,end\na,2024-03-31 00:30 WET,2024-03-31 02:30 WEST\n", "time zones"),
    ("name,duration,deps\nbuild,1,\nb,1,biuld\n", "line 3, column 'deps': .* mean 'build'"),
    ("run,name,duration,deps\n7,a,1,b\n7,b,1,a\n", "run '7': .* a -> b -> a"),
]


@pytest.mark.parametrize(("text", "message"), BAD_TABLES)
def test_a_bad_table_is_refused_with_the_cause(read, text, message):
    with pytest.raises(InputError, match=f"jobs.csv: .*{message}"):
        read(text)


@pytest.mark.parametrize(
    ("columns", "message"),
    [({"durration": "x"}, "mean 'duration'"), ({"pool": "pol"}, "unknown column 'pol'")],
)
def test_a_bad_mapping_is_refused(read, columns, message):
    with pytest.raises(InputError, match=message):
        read(CLEAN, columns=columns)


def test_a_replay_lets_runs_meet_as_they_did(read, minutes):
    text = (
        "run,name,start,end,pool size\n"
        "2,a,2024-03-01 10:04,2024-03-01 10:14,2\n"
        "1,a,2024-03-01 10:00,2024-03-01 10:10,2\n"
    )
    assert read(text).pools["default"].slots == 2
    assert (minutes(text), minutes(text, default=1)) == ([10, 10], [10, 16])


@pytest.mark.parametrize(
    "text", ["run,name,duration\n1,a,3\n2,a,4\n", "run,name,start,end\n1,a,0,3\n2,a,1,5\n"]
)
def test_runs_with_no_known_start_never_meet(read, minutes, text):
    assert minutes(text, default=1) == [3 / 60, 4 / 60]
    assert "one after another" in read(text).notes[0]


def test_a_run_with_no_time_does_not_cost_the_others_their_arrivals(read):
    records = read("run,name,submitted,seconds\n1,a,0,9\n2,a,20,9\n3,a,,9\n")
    assert [run.start for run in records.runs] == [0, 20 * S]
    assert reasons(records) == {"nothing says when its run arrived": (4,)}


def test_a_run_is_one_run_however_its_digits_are_typed(read):
    [run] = read("run,task,duration\n41,a,1\n\uff14\uff11,b,2\n").runs
    assert [task.name for task in run.tasks] == ["a", "b"]


def test_the_order_of_rows_changes_nothing(read):
    random = Random(0)
    rows = [
        [run, name, stage, pool, status, start := run + at + random.randrange(2), start + 1]
        for run in range(0, 30, 3)
        for at, (name, stage) in enumerate(zip("abbcc", "12233", strict=True))
        for pool, status in [(random.choice(["x,y", "y,x"]), random.choice(["failed", "ok"]))]
    ]
    header = ["run", "name", "stage", "pool", "status", "start", "end"]
    for columns in {}, {"run": "", "stage": ""}, {"stage": "", "deps": "", "queued": "run"}:
        orders = rows, random.sample(rows, len(rows))
        first, second = (read(table(header, *each), columns=columns).runs for each in orders)
        assert first == second


@pytest.mark.parametrize("column", ["stage", "needs"])
def test_many_rows_after_many_others_take_a_dep_each(save, minutes, column):
    cells = {"stage": ("build", "test"), "needs": ("", "a")}[column]
    rows = [("a", cells[0], 0, 60 + n % 61) for n in range(2_500)]
    rows += [("b", cells[1], 120, 180)] * 2_500
    text = table(("name", column, "start", "end"), *rows)
    assert read_history(save(text)).deps.shape[1] == 5_000
    assert minutes(text, default=None) == [3]


def test_too_many_rows_are_refused_before_any_is_read(read, monkeypatch):
    monkeypatch.setattr(sheet, "MAX_OPS", 3)
    assert len(seconds(read("name,duration\n" + "a,1\n\n" * 3))) == 3
    with pytest.raises(InputError, match="more rows than the limit of 3"):
        read("name,duration\n" + "a,12:30\n" * 4)


def test_a_row_is_placed_by_its_line_past_the_first_block(read):
    text = 'name,duration\n"two\nlines",1\n' + "a,1\n" * 2_500 + "b,soon\n"
    assert list(reasons(read(text)).values()) == [(2_504,)]
