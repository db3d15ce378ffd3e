"""What Slurm, Nextflow, Airflow, GitHub, GitLab and Jenkins mean by their exports."""

import re

import pytest

from issue_sim import InputError
from tests.engines.reading import MINUTE, deps_of, noted, reasons, seconds, tasks


def dated(*lines):
    """A table in which @10:05 is that time on one day."""
    return re.sub(r"@(\d\d:\d\d)", r"2025-06-02T\1:00", "\n".join(lines))


@pytest.mark.parametrize(
    ("state", "ending"),
    [
        ("CANCELLED by 7", "cancelled"),
        ("CANCELLED+", "cancelled"),
        ("RUNNING", "cancelled"),
        ("PREEMPTED", "failed"),
        ("REQUEUED", "failed"),
        ("NODE_FAIL", "failed"),
    ],
)
def test_an_attempt_that_held_slots_is_load_however_it_ended(read, state, ending):
    end = "Unknown" if state == "RUNNING" else "@09:20"
    text = dated("JobID|AllocCPUS|State|Start|End|Elapsed", f"5|3|{state}|@09:00|{end}|20:00")
    [task] = tasks(read(text))
    assert (task.duration, task.claim, task.ending) == (20 * MINUTE, 3, ending)


def test_a_requeued_job_stays_one_run_though_it_is_submitted_anew(read):
    text = dated(
        "JobID|JobName|State|Submit|Start|End",
        "5|fold|REQUEUED|@01:00|@01:00|@01:30",
        "6|fold|COMPLETED|@02:00|@02:00|@02:05",
        "5|fold|COMPLETED|@01:30|@07:00|@07:10",
    )
    assert list(map(deps_of, read(text).runs)) == [
        {"fold": set(), "fold~2": {"fold"}},
        {"fold": set()},
    ]


def test_the_jobs_of_an_array_are_no_retries_of_each_other(minutes):
    text = dated(
        "JobID|JobName|State|Submit|Start|End",
        "5_0|fold|FAILED|@01:00|@01:00|@01:30",
        "5_1|fold|COMPLETED|@01:00|@01:30|@01:50",
    )
    assert minutes(text, default=2) == [30, 20]


@pytest.mark.parametrize(
    "text",
    [
        dated("JobName|Submit|Elapsed", "a|@01:00|00:10:00", "b|@05:00|00:20:00"),
        dated("JobName|Start|Elapsed", "a|@01:00|00:10:00", "b|@05:00|00:20:00"),
        dated("job,created_at,started_at,minutes", "a,@01:00,@01:00,10", "b,@05:00,@05:00,20"),
        "job,submit (min),start (min),end (min)\na,0,0,10\nb,240,240,260",
        "job,start,minutes\na,2025-06-02 01:00,10\na,2025-06-04 01:00,20",
    ],
)
def test_jobs_with_no_run_column_arrive_when_they_did(minutes, text):
    assert minutes(text, default=1) == [10, 20]
    assert len(minutes(text, {"run": ""})) == 1


def test_a_job_queues_only_once_it_is_eligible(read, minutes):
    text = dated(
        "JobID|Submit|Eligible|Start|End",
        "1|@01:00|@01:00|@01:00|@01:30",
        "2|@01:05|@01:30|@01:30|@01:40",
    )
    records = read(text)
    assert minutes(text) == [30, 35]
    assert tasks(records)[1].eligible == 25 * MINUTE


@pytest.mark.parametrize("start", ["None", "@01:45"])
def test_a_slurm_job_cancelled_in_the_queue_is_load_unless_it_was_never_eligible(
    read, minutes, start
):
    text = dated(
        "JobID|JobName|Partition|AllocCPUS|ReqCPUS|State|Submit|Eligible|Start|End|Elapsed",
        "1|a|big|8|6|COMPLETED|@01:00|@01:00|@01:00|@02:00|01:00:00",
        f"2|a|big,small|0|6|CANCELLED by 7|@01:30|@01:30|{start}|@01:45|00:00:00",
        f"3|a|big|0|6|CANCELLED by 7|@01:30|Unknown|{start}|@01:45|00:00:00",
        "4|a|big|0|6|PENDING|@01:50|@01:50|Unknown|Unknown|00:00:00",
    )
    records = read(text)
    assert [(task.claim, task.pool) for task in tasks(records)] == [(8, "big"), (6, "big")]
    assert minutes(text, big=8) == [60, 90]
    assert [run.wall for run in records.runs] == [60 * MINUTE, None]
    assert reasons(records) == {
        "it ended before it joined a queue": (4,),
        "the status is pending": (5,),
    }


def test_a_github_job_that_no_runner_took_never_ran(read):
    records = read(
        dated(
            "run_id,name,conclusion,runner_name,created_at,started_at,completed_at",
            "1,test,cancelled,box,@01:00,@01:00,@01:05",
            "2,test,cancelled,,@01:00,@01:00,@01:50",
        )
    )
    assert [task.ending for task in tasks(records)] == ["cancelled", "gave_up"]


def test_a_gitlab_job_that_gave_up_follows_its_stage_and_one_never_queued_is_no_load(read):
    records = read(
        dated(
            "pipeline_id,name,stage,status,created_at,started_at,finished_at,queued_duration",
            "1,make,build,success,@01:00,@01:00,@01:05,0",
            "1,unit,test,canceled,@01:00,,@01:30,1500",
            "1,ship,deploy,canceled,@01:00,,@01:30,",
        )
    )
    assert deps_of(records.runs[0]) == {"make": set(), "unit": {"make"}}
    assert reasons(records) == {"it ended before it joined a queue": (4,)}


@pytest.mark.parametrize(
    ("headers", "cells"),
    [
        ("NCPUS", "12"),
        ("AllocCPUS", "0.0117K"),
        ("ReqCPUS", "12"),
        ("AllocTRES", "billing=30,cpu=12,gres/gpu=1,mem=16G,node=1"),
        ("ReqTRES", "cpu=12,mem=16G"),
        ("ReqCPUS|AllocTRES", "2|billing=30,cpu=12"),
        ("ReqCPUS|AllocTRES", "12|"),
    ],
)
def test_a_claim_is_read_wherever_slurm_puts_it(read, headers, cells):
    assert tasks(read(f"JobID|ElapsedRaw|{headers}\n1|60|{cells}"))[0].claim == 12


def test_slurms_steps_are_no_jobs_even_without_ids(read):
    rows = "sim|p|60\nbatch||60\nextern||60\nmpirun||59\nbatch|p|7"
    assert sorted(seconds(read(f"JobName|Partition|ElapsedRaw\n{rows}"))) == [7, 60]
    records = read("JobName|ElapsedRaw\nsim|60\nbatch|60\nextern|60")
    assert seconds(records) == [60]
    assert noted(records, "sacct -X")
    assert sum(seconds(read("job,seconds\nsim,60\nbatch,5"))) == 65


def test_fixed_width_output_gets_the_flag_that_mends_it(read):
    with pytest.raises(InputError, match="sacct -P"):
        read("JobID        JobName    Elapsed \n--------- ---------- ---------- \n7  a  00:01:00")


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("submit\tduration\trealtime", "1750000000000\t9000\t6000"),
        ("submit\tduration\trealtime", "2025-06-15 15:06:40.000\t9s\t6s"),
        ("submit\tstart\tcomplete\tduration", "1750000000000\t1750000003000\t1750000009000\t9000"),
    ],
)
def test_nextflow_counts_in_milliseconds_and_its_duration_from_the_submission(read, header, cells):
    [run] = read(f"task_id\thash\tname\t{header}\n1\tab/12\tALIGN\t{cells}").runs
    [task] = run.tasks
    assert (task.started, task.duration, run.wall) == (3e9, 6e9, 9e9)


def test_nextflow_tasks_wait_for_earlier_processes_and_not_for_their_submission(minutes):
    text = dated(
        "name,status,submit,duration,realtime",
        *(f"ALIGN (s{n}),COMPLETED,@01:{n}0,10m,10m" for n in range(4)),
        "REPORT,COMPLETED,@01:40,3m,3m",
    )
    assert [minutes(text, default=n) for n in (1, 2, 4)] == [[43], [23], [13]]


def test_nextflow_without_realtime_says_that_the_wait_is_included(read):
    records = read("task_id,hash,name,duration\n1,ab/12,A,9000")
    assert seconds(records) == [9]
    assert noted(records, "includes the wait")


def test_jenkins_counts_in_milliseconds(minutes):
    rows = "ci,1,SUCCESS,1750000000000,120000\nci,2,SUCCESS,1750000060000,60000"
    assert minutes(f"job,number,result,timestamp,duration\n{rows}", default=1) == [2, 2]


def test_a_bare_duration_beside_times_in_milliseconds_is_called_unclear(read):
    assert noted(read("job,start,duration\na,1750000000000,5000"), "is unclear")
    assert not noted(read("job,start,duration\na,1750000000,5000"), "is unclear")


def test_the_unit_that_the_times_reveal_holds_for_rows_without_them(read):
    text = dated("job,start,end,duration", "a,@01:00,@01:02,120000", "b,@01:00,,30000")
    assert seconds(read(text)) == [120, 30]


@pytest.mark.parametrize("end", ["@02:10", "@04:10"])
@pytest.mark.parametrize("elapsed", ["00:20:00", "1200"])
def test_a_stated_duration_wins_when_the_clocks_change(read, end, elapsed):
    records = read(dated("job,start,end,elapsed", f"a,@02:50,{end},{elapsed}"))
    assert (seconds(records), records.runs[0].wall) == ([1200], 20 * MINUTE)
    assert noted(records, "clocks changed")


def test_a_duration_that_states_its_unit_wins_over_the_times(read):
    assert seconds(read(dated("job,start,end,elapsed", "a,@02:00,@02:30,00:20:00"))) == [1200]


def test_a_deferred_task_holds_no_slot_until_it_is_queued_again(read, minutes):
    text = dated(
        "dag_id,run_id,task_id,start_date,end_date,duration,queued_dttm",
        "d,r,sense,@01:00,@01:41,2460,@01:40",
        "d,r,load,@01:00,@01:30,1800,@01:00",
    )
    records = read(text)
    assert (seconds(records), minutes(text, default=1)) == ([1800, 60], [41])


def test_an_airflow_task_that_skipped_itself_held_a_slot(read):
    assert seconds(read("dag_id,task_id,state,duration\nd,a,skipped,40\nd,b,skipped,0")) == [40]


def test_spellings_of_one_set_of_labels_are_one_pool(read):
    cells = ['"[""self-hosted"",""gpu""]"'] * 2 + ['"GPU, self-hosted"', "gpu;self-hosted", "gpu"]
    records = read("job,seconds,labels\n" + "\n".join(f"a,1,{cell}" for cell in cells))
    assert sorted(task.pool for task in tasks(records)) == ["gpu"] + ["self-hosted,gpu"] * 4


RERUN = (
    "run,job,needs,status,start,end",
    "1,make,,success,@01:00,@01:10",
    "1,test,make,{},@01:10,@01:15",
    "1,test,make,success,@06:00,@06:20",
    "1,ship,test,success,@06:20,@06:21",
)


def test_a_rerun_by_hand_is_a_run_of_its_own(read, minutes):
    text = dated(*RERUN).format("failed")
    records = read(text)
    assert [run.wall / MINUTE for run in records.runs] == minutes(text) == [15, 21]
    assert noted(records, "rerun by hand")
    [run] = read(dated(*RERUN).format("up_for_retry")).runs
    assert deps_of(run)["test~2"] == {"make", "test"}


def test_a_rerun_by_hand_in_a_run_that_goes_on_is_no_retry(read, minutes):
    text = dated(*RERUN, "1,soak,,success,@01:00,@06:05").format("failed")
    records = read(text)
    assert deps_of(records.runs[0])["test~2"] == {"make"}
    assert minutes(text) == [321]


@pytest.mark.parametrize(
    "header",
    [
        "job_name,step_name,number,started_at,completed_at",
        "job_name,name,number,started_at,completed_at",
        "name,steps.name,steps.number,steps.started_at,steps.completed_at",
    ],
)
def test_the_steps_of_a_job_run_in_turn_and_keep_their_runner(read, minutes, header):
    text = dated(
        f"run_id,{header}",
        "1,lint,Ruff,2,@01:01,@01:03",
        "1,lint,Checkout,1,@01:00,@01:01",
        "2,test,Checkout,1,@01:00,@01:01",
        "2,test,Pytest,2,@01:01,@01:09",
    )
    records = read(text)
    assert deps_of(records.runs[0]) == {"lint / Checkout": set(), "Ruff": {"lint / Checkout"}}
    assert minutes(text) == [3, 9]
    assert sorted(minutes(text, default=1)) == [3, 12]


def test_steps_beside_their_jobs_own_row_count_once(minutes):
    header = "run_id,run_started_at,job_name,step_name,minutes"
    text = dated(header, "1,@01:00,test,,9", "1,@01:00,test,Pytest,8", "2,@01:05,test,,9")
    assert minutes(text, default=1) == [9, 13]


@pytest.mark.parametrize("header", ["priority", "priority_weight"])
def test_the_higher_priority_goes_first(minutes, header):
    text = f"job,minutes,deps,pool,{header}\na,5,,p,-1\nb,1,,p,3\nc,5,b,q,\n"
    assert minutes(text, p=1) == [6]
    assert minutes(text, {"priority": ""}, p=1) == [11]


def test_a_priority_is_read_in_any_spelling(read):
    text = 'job,minutes,priority\na,5,"1,200"\nb,1,-2.0\nc,1,1 300\nd,1,4.29E+03'
    assert [task.priority for task in tasks(read(text))] == [1200, -2, 1300, 4290]
    ranked = tasks(read(text.replace("E+03", "E+09")))  # too large for a model
    assert [task.priority for task in ranked] == [1, -1, 2, 3]


@pytest.mark.parametrize("cell", ["P2", "0.5"])
def test_priorities_that_are_no_whole_numbers_cost_no_row(read, cell):
    text = f"job,minutes,priority\na,5,1\nb,1,{cell}\n"
    assert [task.priority for task in tasks(read(text))] == [0, 0]
    assert noted(read(text), "Priorities were ignored")
    with pytest.raises(InputError, match="line 3, column 'priority'"):
        read(text, columns={"priority": "priority"})


def test_the_work_that_was_left_out_is_stated(read):
    records = read("job,hours,cpus,status\na,1,2,ok\nb,3,2,cached\nTotal,4,,")
    assert list(records.notes) == [
        "1 row left out: the status is cached (line 3), with 6.0 slot-hours of work,"
        " 75% of the table's.",
        "1 row left out: a row of totals (line 4).",
    ]


def test_sacct_quotes_nothing(read):
    names = ['"a', "b|c", 'd"', '"e" f', "g||"]
    rows = (f"{n}|{name}|p|x|y|@01:0{n}|@02:00" for n, name in enumerate(names))
    records = read(dated("JobID|JobName|Partition|Account|User|Start|End", *rows))
    assert [(task.name, task.pool) for task in tasks(records)] == [(name, "p") for name in names]


@pytest.mark.parametrize(("indexes", "count"), [("2-101", 100), ("1,3,10-20:5%2", 5)])
def test_an_arrays_row_stands_for_each_task_that_never_started(read, indexes, count):
    text = dated(
        "JobID|State|Submit|Start|End",
        "7_0|COMPLETED|@01:00|@01:00|@02:00",
        f"7_[{indexes}]|CANCELLED by 1|@01:00|None|@03:00",
    )
    assert [[task.ending for task in run.tasks] for run in read(text).runs[1:]] == [
        ["gave_up"]
    ] * count
    with pytest.raises(InputError, match="more rows than the limit"):
        read(text.replace(indexes, "1-999999999"))


def test_a_slot_may_be_any_of_slurms_resources(read):
    text = dated(
        "JobID|State|Submit|Start|End|ReqTRES|AllocTRES",
        "1|COMPLETED|@01:00|@01:00|@02:00|cpu=1|cpu=8,gres/gpu:a100=2,gres/gpu=2,mem=1536M",
        "2|COMPLETED|@01:01|@01:01|@02:00|cpu=1|cpu=4,gres/gpu:v100=1,gres/gpumem=9G,mem=16G",
        "3|COMPLETED|@01:02|@01:02|@02:00|cpu=1|cpu=2,mem=1T",
        "4|CANCELLED|@01:03|None|@02:00|cpu=1,gres/gpu=4,mem=1G|",
    )
    gpus, memory = (read(text, columns={"slots": each}) for each in ("gres/gpu", "mem"))
    assert ([task.claim for task in tasks(gpus)], gpus.pools["default"].slot) == ([2, 1, 4], "GPU")
    assert reasons(gpus) == {"it takes no 'gres/gpu'": (4,)}
    assert [task.claim for task in tasks(memory)] == [2, 16, 1024, 1]
    unasked = read(text.replace("ReqTRES", "Other"), columns={"slots": "gres/gpu"})
    assert reasons(unasked)["no ReqTRES says if it asked for 'gres/gpu'"] == (5,)
    assert read(text).pools["default"].slot == "CPU"
    assert noted(read(text), "--column slots=gres/gpu")


def test_a_queue_column_that_holds_the_waits_is_no_pool(read):
    text = "submit_time,start_time,end_time,queue\n0,5,60,{}\n10,40,60,{}\n"
    assert list(read(text.format(5, 30)).pools) == ["default"]
    assert list(read(text.format(1, 2)).pools) == ["1", "2"]
    assert list(read(text.format(5, 30), columns={"pool": "queue"}).pools) == ["30", "5"]


def test_the_long_fraction_of_an_offset_is_no_time_in_milliseconds(read):
    assert not noted(read("end,duration\n7.1234567890123457,2"), "is unclear")


def test_jenkins_is_known_by_any_choice_of_its_fields(read):
    build = '{"_class": "hudson.model.FreeStyleBuild", "timestamp": %d, "duration": %d}'
    builds = ", ".join([build % (1750000000000, 90_000), build % (1750000060000, 0)])
    records = read(f'{{"builds": [{builds}]}}', "builds.json")
    assert seconds(records) == [90]
    assert noted(records, "it is still building")


@pytest.mark.parametrize("header", ["num_gpu", "gpu_num", "GPUs", "requested_number_of_processors"])
def test_an_unused_column_of_sizes_is_named(read, header):
    text = f"submit,duration,{header},node,gpu_time\n0,60,8,n1,480"
    assert noted(read(text), f"add --column 'slots={header}'.")
    assert not noted(read(text, columns={"slots": header}), "takes one slot")


def test_unused_dates_are_named_in_a_table_with_no_other_times(read):
    records = read(dated("made,duration", "@10:00,5", "@10:07,5"))
    assert noted(records, "--column 'queued=made'")


def test_an_export_with_no_header_is_told_so(read):
    with pytest.raises(InputError, match="there is no header; add"):
        read(dated("7|short|@10:00|@10:05|COMPLETED", "8|short|@10:01|@10:09|COMPLETED"))


def test_an_export_with_no_suffix_is_told_to_get_one(read):
    with pytest.raises(InputError, match=r"line 1.*end its name in \.csv"):
        read("JobID|Elapsed\n7|00:05:00", "jobs")
