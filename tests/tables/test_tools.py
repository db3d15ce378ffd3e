"""What Slurm, Nextflow, Airflow, GitHub, GitLab and Jenkins mean by their exports."""

import re

import pytest

import issue_sim
from issue_sim.backends.simulator import play
from issue_sim.errors import InputError
from issue_sim.model import draw, replay
from issue_sim.model.recorded import occupancy_of
from tests.tables.test_task_tables import reasons, seconds

MINUTE = 60 * 10**9


def dated(*lines):
    """A table in which @10:05 is that time on one day."""
    return re.sub(r"@(\d\d:\d\d)", r"2025-06-02T\1:00", "\n".join(lines))


def minutes(records, **slots):
    traces = sorted(play(draw(replay(records).with_slots(slots))), key=lambda t: t.started_ns)
    return [trace.wall_ns / MINUTE for trace in traces]


def tasks(records):
    return [task for run in records.runs for task in run.tasks]


def noted(records, words):
    return any(words in note for note in replay(records).replay.notes)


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
    assert (task.duration_ns, task.claim, task.ending) == (20 * MINUTE, 3, ending)


def test_a_requeued_job_stays_one_run_though_it_is_submitted_anew(read):
    records = read(
        dated(
            "JobID|JobName|State|Submit|Start|End",
            "5|fold|REQUEUED|@01:00|@01:00|@01:30",
            "6|fold|COMPLETED|@02:00|@02:00|@02:05",
            "5|fold|COMPLETED|@01:30|@07:00|@07:10",
        )
    )
    assert minutes(records) == [40, 5]


def test_the_jobs_of_an_array_are_one_run_and_no_retries_of_each_other(read):
    records = read(
        dated(
            "JobID|JobName|State|Submit|Start|End",
            "5_0|fold|FAILED|@01:00|@01:00|@01:30",
            "5_1|fold|COMPLETED|@01:00|@01:30|@01:50",
        )
    )
    assert minutes(records) == [30]


@pytest.mark.parametrize(
    "text",
    [
        dated("JobName|Submit|Elapsed", "a|@01:00|00:10:00", "b|@05:00|00:20:00"),
        dated("JobName|Start|Elapsed", "a|@01:00|00:10:00", "b|@05:00|00:20:00"),
        dated("job,created_at,started_at,minutes", "a,@01:00,@01:02,10", "b,@05:00,@05:00,20"),
        "job,submit (min),start (min),end (min)\na,0,2,12\nb,240,240,260",
        "job,start,minutes\na,2025-06-02 01:00,10\na,2025-06-04 01:00,20",
    ],
)
def test_jobs_with_no_run_column_arrive_when_they_did(read, text):
    assert minutes(read(text), default=1) == [10, 20]
    assert minutes(read(text, columns={"run": ""}), default=1) == [30]


def test_a_job_queues_only_once_it_is_eligible(read):
    records = read(
        dated(
            "JobID|Submit|Eligible|Start|End",
            "1|@01:00|@01:00|@01:00|@01:30",
            "2|@01:05|@01:30|@01:30|@01:40",
        )
    )
    assert minutes(records) == [30, 35]
    assert occupancy_of(records.runs)["default"].share_of_waiting_at(1) == 0


@pytest.mark.parametrize("start", ["None", "@01:45"])
def test_a_slurm_job_cancelled_in_the_queue_is_load_unless_it_was_never_eligible(read, start):
    records = read(
        dated(
            "JobID|JobName|Partition|AllocCPUS|ReqCPUS|State|Submit|Eligible|Start|End|Elapsed",
            "1|a|big|8|6|COMPLETED|@01:00|@01:00|@01:00|@02:00|01:00:00",
            f"2|a|big,small|0|6|CANCELLED by 7|@01:30|@01:30|{start}|@01:45|00:00:00",
            f"3|a|big|0|6|CANCELLED by 7|@01:30|Unknown|{start}|@01:45|00:00:00",
            "4|a|big|0|6|PENDING|@01:50|@01:50|Unknown|Unknown|00:00:00",
        )
    )
    assert [(task.claim, task.pool) for task in tasks(records)] == [(8, "big"), (6, "big")]
    assert minutes(records, big=8) == [60, 90]
    assert [run.makespan_ns for run in records.runs] == [60 * MINUTE, None]
    assert [(each.lines, each.unmeasured) for each in records.left_out] == [((4,), 0), ((5,), 1)]
    assert noted(records, "1 of 2 tasks (50%, and 42.9% of the work) gave up")


def test_a_github_job_that_no_runner_took_never_ran(read):
    records = read(
        dated(
            "run_id,name,conclusion,runner_name,created_at,started_at,completed_at",
            "1,test,cancelled,box,@01:00,@01:00,@01:05",
            "2,test,cancelled,,@01:00,@01:00,@01:50",
        )
    )
    assert [task.ending for task in tasks(records)] == ["cancelled", "gave up"]


def test_a_gitlab_job_that_gave_up_follows_its_stage_and_one_never_queued_is_no_load(read):
    records = read(
        dated(
            "pipeline_id,name,stage,status,created_at,started_at,finished_at,queued_duration",
            "1,make,build,success,@01:00,@01:00,@01:05,0",
            "1,unit,test,canceled,@01:00,,@01:30,1500",
            "1,ship,deploy,canceled,@01:00,,@01:30,",
        )
    )
    assert [(task.name, task.deps) for task in tasks(records)] == [
        ("make", ()),
        ("unit", ("make",)),
    ]
    assert reasons(records) == {"canceled before it joined a queue": (4,)}


@pytest.mark.parametrize(
    ("headers", "cells"),
    [
        ("NCPUS", "12"),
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
    assert seconds(read(f"JobName|Partition|ElapsedRaw\n{rows}")) == [60, 7]
    records = read("JobName|ElapsedRaw\nsim|60\nbatch|60\nextern|60")
    assert seconds(records) == [60]
    assert noted(records, "sacct -X")
    assert seconds(read("job,seconds\nsim,60\nbatch,5")) == [60, 5]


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
    assert (task.started_ns, task.duration_ns, run.makespan_ns) == (3e9, 6e9, 9e9)


def test_nextflow_tasks_are_one_run_and_wait_until_they_were_submitted(read):
    records = read(
        dated(
            "name,status,submit,duration,realtime",
            "A,COMPLETED,@01:00,5m,5m",
            "B,COMPLETED,@01:05,3m,3m",
            "C,ABORTED,@01:05,-,-",
        )
    )
    assert minutes(records) == [8]
    assert records.left_out[0].unmeasured == 1


def test_nextflow_without_realtime_says_that_the_wait_is_included(read):
    records = read("task_id,hash,name,duration\n1,ab/12,A,9000")
    assert seconds(records) == [9]
    assert noted(records, "includes the wait")


def test_jenkins_counts_in_milliseconds(read):
    rows = "ci,1,SUCCESS,1750000000000,120000\nci,2,SUCCESS,1750000060000,60000"
    assert minutes(read(f"job,number,result,timestamp,duration\n{rows}"), default=1) == [2, 2]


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
    assert (seconds(records), records.runs[0].makespan_ns) == ([1200], 20 * MINUTE)
    assert noted(records, "clocks change")


def test_a_duration_that_states_its_unit_wins_over_the_times(read):
    assert seconds(read(dated("job,start,end,elapsed", "a,@02:00,@02:30,00:20:00"))) == [1200]


def test_a_deferred_task_holds_no_slot_until_it_is_queued_again(read):
    records = read(
        dated(
            "dag_id,run_id,task_id,start_date,end_date,duration,queued_dttm",
            "d,r,sense,@01:00,@01:41,2460,@01:40",
            "d,r,load,@01:00,@01:30,1800,@01:00",
        )
    )
    assert (seconds(records), minutes(records, default=1)) == ([60, 1800], [41])


def test_an_airflow_task_that_skipped_itself_held_a_slot(read):
    assert seconds(read("dag_id,task_id,state,duration\nd,a,skipped,40\nd,b,skipped,0")) == [40]


def test_spellings_of_one_set_of_labels_are_one_pool(read):
    cells = ['"[""self-hosted"",""gpu""]"'] * 2 + ['"GPU, self-hosted"', "gpu;self-hosted", "gpu"]
    records = read("job,seconds,labels\n" + "\n".join(f"a,1,{cell}" for cell in cells))
    assert [task.pool for task in tasks(records)] == ["self-hosted,gpu"] * 4 + ["gpu"]


RERUN = (
    "run,job,needs,status,start,end",
    "1,make,,success,@01:00,@01:10",
    "1,test,make,{},@01:10,@01:15",
    "1,test,make,success,@06:00,@06:20",
    "1,ship,test,success,@06:20,@06:21",
)


def test_a_rerun_by_hand_is_a_run_of_its_own(read):
    records = read(dated(*RERUN).format("failed"))
    assert [run.makespan_ns / MINUTE for run in records.runs] == minutes(records) == [15, 21]
    assert noted(records, "rerun by hand")
    assert minutes(read(dated(*RERUN).format("up_for_retry"))) == [36]


def test_a_rerun_by_hand_in_a_run_that_goes_on_is_no_retry(read):
    records = read(dated(*RERUN, "1,soak,,success,@01:00,@06:05").format("failed"))
    assert tasks(records)[2].deps == ("make",)
    assert minutes(records) == [321]


@pytest.mark.parametrize(
    "header",
    [
        "job_name,step_name,number,started_at,completed_at",
        "job_name,name,number,started_at,completed_at",
        "name,steps.name,steps.number,steps.started_at,steps.completed_at",
    ],
)
def test_the_steps_of_a_job_run_in_turn_and_keep_their_runner(read, header):
    records = read(
        dated(
            f"run_id,{header}",
            "1,lint,Ruff,2,@01:01,@01:03",
            "1,lint,Checkout,1,@01:00,@01:01",
            "2,test,Checkout,1,@01:00,@01:01",
            "2,test,Pytest,2,@01:01,@01:09",
        )
    )
    assert [(task.name, task.deps) for task in records.runs[0].tasks] == [
        ("Ruff", ("lint / Checkout",)),
        ("lint / Checkout", ()),
    ]
    assert minutes(records) == [3, 9]
    assert sorted(minutes(records, default=1)) == [3, 12]


def test_steps_beside_their_jobs_own_row_count_once(read):
    header = "run_id,run_started_at,job_name,step_name,minutes"
    records = read(dated(header, "1,@01:00,test,,9", "1,@01:00,test,Pytest,8", "2,@01:05,test,,9"))
    assert minutes(records, default=1) == [9, 13]


@pytest.mark.parametrize("header", ["priority", "priority_weight"])
def test_the_higher_priority_goes_first(read, header):
    text = f"job,minutes,deps,pool,{header}\na,5,,p,-1\nb,1,,p,3\nc,5,b,q,\n"
    assert minutes(read(text), p=1) == [6]
    assert minutes(read(text, columns={"priority": ""}), p=1) == [11]


def test_a_priority_in_any_spelling(read):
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
    assert list(map(str, records.left_out)) == [
        "1 row left out: the status is cached (line 3), with 6.0 slot-hours of work,"
        " 75% of the table's",
        "1 row left out: a row of totals (line 4)",
    ]


@pytest.mark.parametrize(
    ("name", "slots", "wall"),
    [
        ("sacct-requeued.csv", {}, 36_000),
        ("sacct-eligible.csv", {}, 10_800),
        ("sacct-tres.csv", {"p": 64}, 7_200),
        ("sacct-cancelled.csv", {"p": 4}, 15_000),
        ("nextflow-raw.tsv", {}, 8),
        ("nextflow-default.tsv", {"default": 1}, 118),
        ("airflow-deferred.csv", {"default_pool": 1}, 7_200),
    ],
)
def test_a_shared_case_takes_its_known_time(shared, name, slots, wall):
    [trace] = play(draw(issue_sim.load(shared / "cases" / name).with_slots(slots)))
    assert trace.wall_ns == wall * 10**9


@pytest.mark.parametrize(
    ("name", "target", "slots"),
    [
        ("cancelled-in-queue.csv", "p95<=25m", {"linux": 5}),
        ("daily-peak.csv", "p95<=25m", {"linux": 6}),
        ("sacct-no-run-column.csv", "p95<=1h", {"short": 1}),
    ],
)
def test_a_shared_case_gets_its_known_size(shared, name, target, slots):
    assert issue_sim.plan(issue_sim.load(shared / "cases" / name), target).slots == slots
