"""What a replay reads into a table, judged by a separate queue."""

import random

import pytest

import issue_sim
from tests.fitting.histories import Pattern, demand, serve, write_history
from tests.history.queues import (
    EPOCH,
    HEADER,
    fewest_slots,
    p95,
    p95_at,
    requests,
    rows,
    served,
    served_wide,
)

JOBS = requests()


def wall(model, **slots):
    return issue_sim.run(model, slots=slots, gains=False).wall


def test_start_up_holds_a_slot_at_every_size(load):
    model = load(HEADER, rows(served(JOBS, 8, startup=7)))
    assert issue_sim.run(model, gains=False).ports["pool"].slots == 8
    for slots in 7, 8, 12:
        assert wall(model, pool=slots).p95 == pytest.approx(p95_at(JOBS, slots, 7), rel=0.01)


@pytest.mark.parametrize(("slots", "startup"), [(16, 60), (40, 300)])
def test_slots_that_are_starting_up_count_towards_a_size_that_is_not_stated(load, slots, startup):
    model = load(HEADER, rows(served(JOBS, slots, startup)))
    assert wall(model, pool=slots - 3).p95 == pytest.approx(p95_at(JOBS, slots - 3, startup))


def test_a_plan_for_waits_names_the_start_up_that_it_does_not_count(load):
    plan = issue_sim.plan(load(HEADER, rows(served(JOBS, 8, startup=7))), "wait.p95<=5s")
    assert "also takes 7s to start" in plan.conclusion


def test_clocks_that_are_a_little_off_add_no_slot(load):
    early = [2 * (n % 10 == 0) for n in range(len(JOBS))]
    times = [(at, a - by, b - by) for (at, a, b), by in zip(served(JOBS, 6), early, strict=True)]
    model = load(HEADER, rows(times))
    assert issue_sim.run(model, gains=False).ports["pool"].slots == 6
    assert issue_sim.plan(model, "p95<=170s").slots == {"pool": fewest_slots(JOBS, 170)}


def test_a_delay_before_the_queue_is_a_wait_at_every_size_and_holds_no_slot(load):
    times = [(at - 30, start, end) for at, start, end in served(JOBS, 8)]
    analysis = issue_sim.run(load(HEADER, rows(times)), slots={"pool": 6}, gains=False)
    assert analysis.wall.p95 == pytest.approx(30 + p95_at(JOBS, 6), rel=0.01)
    assert analysis.ports["pool"].queue.mean > 30


def test_a_long_gap_holds_no_slot_unless_a_queue_shows_that_it_does(load):
    model = load(HEADER, rows(served(JOBS, 1_000, startup=120)))
    assert issue_sim.run(model, gains=False).ports["pool"].busy == pytest.approx(5, rel=0.15)
    assert issue_sim.plan(model, "p95<=5m").range


def test_slots_left_idle_behind_a_wide_job_raise_no_doubt(load):
    claims = random.Random(0).choices([1, 1, 1, 2, 4, 8, 16], k=len(JOBS))
    table = zip(rows(served_wide(JOBS, claims, 36)), claims, strict=True)
    model = load(f"{HEADER},slots", [(*row, claim) for row, claim in table])
    p95s = {n: p95([end - at for at, _, end in served_wide(JOBS, claims, n)]) for n in (41, 42)}
    plan = issue_sim.plan(model, f"p95<={p95s[42]}s")
    assert p95s[41] > p95s[42] and (plan.slots, plan.range) == ({"pool": 42}, None)


def test_a_stated_size_that_the_record_far_exceeds_gives_way(load):
    model = load(f"{HEADER},pool_size", [(*row, 5) for row in rows(served(JOBS, 8))])
    analysis = issue_sim.run(model, gains=False)
    assert (analysis.ports["pool"].slots, analysis.wall.p95) == (8, p95_at(JOBS, 8))


def test_waits_at_a_smaller_stated_size_say_nothing_against_the_larger(load):
    halves = (JOBS[:750], 4), ([(at + 9_000, time) for at, time in JOBS[750:]], 12)
    table = [(*row, size) for jobs, size in halves for row in rows(served(jobs, size))]
    plan = issue_sim.plan(load(f"{HEADER},pool_size", table), "p95<=200s")
    assert plan.slots == {"pool": fewest_slots(halves[0][0] + halves[1][0], 200)}


def test_the_record_stands_beside_its_replay(load):
    times = served(JOBS, 6)
    record = issue_sim.run(load(HEADER, rows(times)), slots={"pool": 20}, gains=False).record
    assert record.slots == {"pool": 6}
    assert record.p95 == record.replay_p95 == p95([end - arrival for arrival, _, end in times])
    assert record.mean == pytest.approx(record.replay_mean)


def test_the_order_of_rows_changes_nothing(load):
    tied = [("job", "pool", arrival // 60 * 60, duration) for arrival, duration in JOBS]
    shuffled = random.Random(0).sample(tied, len(tied))
    first, second = (load("name,pool,submitted,duration", each) for each in (tied, shuffled))
    assert wall(first, pool=6) == wall(second, pool=6)
    assert issue_sim.run(first, gains=False).runs == len(JOBS)


def held_back(seed=0):
    """Two jobs in three wait for up to half an hour, with slots to spare."""
    chance = random.Random(seed)
    waits = (chance.choice([0, chance.randrange(1_800), chance.randrange(300)]) for _ in JOBS)
    return [(at, at + wait, at + wait + time) for (at, time), wait in zip(JOBS, waits, strict=True)]


def test_waiting_is_kept_on_a_pool_of_unknown_size_and_holds_no_slot(load):
    times = held_back()
    analysis = issue_sim.run(load(HEADER, rows(times)), gains=False)
    assert analysis.wall.p95 == pytest.approx(p95([end - at for at, _, end in times]), abs=1)
    assert analysis.ports["pool"].busy == pytest.approx(5, rel=0.15)
    waits = [start - at for at, start, _ in times]
    assert analysis.ports["pool"].queue.mean == pytest.approx(sum(waits) / len(waits), abs=1)


def test_waits_that_no_full_pool_explains_give_a_range_and_no_safe_size(load):
    times = held_back()
    model = load(f"{HEADER},pool_size", [(*row, 40) for row in rows(times)])
    recorded = p95([end - at for at, _, end in times])
    plan = issue_sim.plan(model, f"p95<={recorded + 5}s")
    least, most = plan.range["pool"]
    assert least <= fewest_slots(JOBS, recorded + 5) < most == plan.slots["pool"] <= 40
    assert plan.safe is None
    assert "does not carry one size" in plan.conclusion.split(". ")[0]

    missed = issue_sim.plan(model, f"p95<={recorded // 2}s")
    assert not missed.feasible
    assert missed.range == {"pool": (41, None)}


def test_a_size_whose_waits_made_the_record_miss_is_never_advised(load):
    """The waits are too short to matter to run times, but the target is about them."""
    jobs = [(at, 100 * time) for at, time in requests(600, gap=1_000)]
    late = [(at, at + 90 * (n % 5 == 0), time) for n, (at, time) in enumerate(jobs)]
    table = [("job", "pool", at, start, start + time, 30) for at, start, time in late]
    plan = issue_sim.plan(load(f"{HEADER},pool_size", table), "wait.p95<=1m")
    assert not plan.feasible


def test_a_pool_that_serves_in_another_order_still_replays_its_record(load):
    """Last come, first served, on one slot."""
    waiting, times, now, coming = [], [], EPOCH, requests(400, gap=60)[::-1]
    while coming or waiting:
        while coming and (coming[-1][0] <= now or not waiting):
            waiting.append(coming.pop())
            now = max(now, waiting[-1][0])
        arrival, duration = waiting.pop()
        times.append((arrival, now, now := now + duration))
    recorded = p95([end - at for at, _, end in times])
    assert wall(load(HEADER, rows(times))).p95 == pytest.approx(recorded, rel=0.01)


def test_each_period_has_its_own_size_and_the_hardest_is_the_safe_one(load):
    week = 7 * 86_400
    weeks = [requests(round(0.97 * week / gap), gap, 6_000, seed=1) for gap in (2_000, 700, 2_000)]
    weeks = [
        [(at - jobs[0][0] + EPOCH + n * week, time) for at, time in jobs]
        for n, jobs in enumerate(weeks)
    ]
    weeks = [
        [job for job in jobs if job[0] < EPOCH + (n + 1) * week] for n, jobs in enumerate(weeks)
    ]
    jobs = [job for each in weeks for job in each]
    model = load("name,pool,submitted,duration", [("job", "pool", *job) for job in jobs])
    plan = issue_sim.plan(model, "p95<=7h")
    needs = [fewest_slots(each, 7 * 3_600) for each in weeks]
    assert plan.slots == {"pool": fewest_slots(jobs, 7 * 3_600)}
    assert [(each.start, each.runs, each.slots["pool"]) for each in plan.periods] == [
        (n * week, len(weeks[n]), needs[n]) for n in range(3)
    ]
    assert plan.safe == {"pool": max(*needs, plan.slots["pool"])}


@pytest.mark.parametrize(
    ("hours", "period", "count"),
    [(0.4, None, 0), (2.6, "hour", 3), (59, "hour", 59), (61, "day", 3), (425, "week", 3)],
)
def test_periods_are_the_longest_unit_of_which_there_are_three(load, hours, period, count):
    table = [("job", "pool", EPOCH + round(hours * 36 * n), 1) for n in range(101)]
    plan = issue_sim.plan(load("name,pool,submitted,duration", table), "p95<=1m")
    assert (plan.period, len(plan.periods), plan.safe) == (period, count, {"pool": 1})


def test_a_period_that_no_size_serves_is_named(load):
    table = [("job", "pool", EPOCH + 60 * n, 100 if 60 <= n < 65 else 1) for n in range(180)]
    plan = issue_sim.plan(load("name,pool,submitted,duration", table), "p95<=50s")
    assert [each.slots for each in plan.periods] == [{"pool": 1}, None, {"pool": 1}]
    assert "In 1 of its 3 hours, no size meets" in plan.conclusion


@pytest.mark.parametrize(
    ("pattern", "slots", "error"),
    [
        (Pattern(days=2, clients=6, slots=(16,)), 8, 0.01),
        (Pattern(days=4, slowdown=0.06), 20, 0.05),
        (Pattern(days=4, patience=900, slots=(2,), per_hour=14), 8, 0.05),
    ],
    ids=["closed loop", "slowdown", "gave up"],
)
def test_a_history_predicts_another_size(tmp_path, pattern, slots, error):
    runs = demand(pattern, 0)
    model = issue_sim.load(write_history(tmp_path / "ci.csv", pattern, runs))
    assert wall(model, linux=slots).p95 == pytest.approx(
        p95(serve(runs, pattern, slots)[1]), rel=error
    )


def test_spells_of_long_work_are_no_slowdown(load):
    jobs = [(at, time * (3 if at // 3_000 % 3 == 0 else 1)) for at, time in requests(4_000)]
    model = load(HEADER, rows(served(jobs, 100)))
    assert wall(model, pool=12).p95 == pytest.approx(p95_at(jobs, 12), rel=0.01)


def test_a_job_cancelled_while_running_keeps_its_time_and_a_failure_is_no_miss(load):
    statuses = ["failed", "cancelled", "success", "failed"]
    table = [
        ("job", "pool", EPOCH + 5 * n, EPOCH + 5 * n, EPOCH + 5 * n + 20, statuses[n % 4])
        for n in range(40)
    ]
    plan = issue_sim.plan(load(f"{HEADER},status", table), "max<=20s")
    assert plan.slots == {"pool": 4}


def test_a_job_that_was_dropped_at_once_while_its_run_went_on_is_no_demand(load):
    table = []
    for run in range(20):
        at = EPOCH + 10_000 * run
        extra = (at, at + 900, "success") if run % 2 else ("", at + 1, "cancelled")
        table += [(run, "test", at, at, at + 100, "success"), (run, "extra", at, *extra)]
    assert wall(load("run,name,submitted,start,end,status", table)).mean == 500


def test_steps_that_shared_cores_take_longer_or_less_at_other_sizes(load):
    """Eight steps of 10 s each, four at a time on two cores."""
    table = [(1, f"cc{n}", "jobs", 4, 20 * (n // 4), 20 * (n // 4) + 20) for n in range(8)]
    model = load("run,name,pool,pool_size,start,end", table, cores=2)
    assert [wall(model, jobs=n).mean for n in (1, 2, 4, 8)] == pytest.approx([80, 40, 40, 40])
    larger = issue_sim.compare(model, {"larger": {"ports.jobs.cores": 4}})
    assert larger.points[1].wall.mean == pytest.approx(20)


def test_more_traffic_says_which_kind_of_growth_it_is(load):
    hour = load("name,submitted,duration", [("job", *job) for job in JOBS])
    days = load("name,submitted,duration", [("job", *job) for job in requests(gap=600)])
    for model, kind in (hour, "means taller bursts"), (days, "means more bursts"):
        analysis = issue_sim.run(model, traffic=2, gains=False)
        assert analysis.runs == 2 * len(JOBS)
        assert any(kind in note for note in analysis.notes)


def test_one_of_several_namesakes_can_be_made_faster(load):
    model = load("run,job,start,end", [(1, "test", 0, 10), (1, "test", 0, 100)])
    assert wall(model.with_faster_op("test~2", 0.5)).mean == pytest.approx(50)
    assert issue_sim.run(model).wall.mean == pytest.approx(100)


@pytest.mark.parametrize("count", [600, 1_200])
def test_jobs_whose_names_all_differ_can_be_made_faster(load, count):
    names = ["".join(chr(ord("g") + int(digit)) for digit in str(n)) for n in range(count)]
    times = [(name, 99 * n, 99 * n + n % 7 * 9, 10) for n, name in enumerate(names)]
    model = load("job,submit,start,duration", times)
    analysis = issue_sim.run(model)
    faster = model.with_faster_op(analysis.ops[0].label, 0.5)
    assert wall(faster).mean < analysis.wall.mean


def test_staging_can_be_made_faster(load):
    model = load("job,duration,input_bytes", [("a", 10, 5 * 10**9)])
    model = model.with_keys({"staging_per_gb": "10s"})
    assert wall(model.with_faster_op("a (staging)", 0.5)).mean == pytest.approx(25 + 10)
    assert issue_sim.run(model).wall.mean == pytest.approx(50 + 10)


def test_the_record_counts_runs_that_took_no_time(load):
    model = load("submit,start,end", [(0, 0, 0), (5, 5, 35), (50, 50, 110)])
    assert model.record.mean == wall(model).mean == pytest.approx(30)
