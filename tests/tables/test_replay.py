import issue_sim
from issue_sim.backends.simulator import play
from issue_sim.model import RecordedRun, Records, Task, draw, replay
from issue_sim.model.recorded import occupancy_of, with_drawn_durations


def run_of(*tasks):
    return RecordedRun("run", "app", tasks, {task.pool: 1 for task in tasks}, started_ns=0)


def wall_ns(*tasks):
    [trace] = play(draw(replay(Records((run_of(*tasks),)))))
    return trace.wall_ns


def test_a_higher_priority_goes_first():
    slow, quick, after = Task("a", (), "p", 5), Task("b", (), "p", 1), Task("c", ("b",), "q", 5)
    assert wall_ns(slow, quick, after) == 11
    assert wall_ns(slow, quick._replace(priority=1), after) == 6


def test_a_task_that_gave_up_takes_the_time_of_its_kind_or_else_of_its_pool():
    run = run_of(
        Task("a", (), "p", 5, kind="a"),
        Task("a~2", (), "p", 1, kind="a", ending="cancelled"),
        Task("b", (), "q", 7, kind="b"),
        Task("a~3", (), "p", 0, kind="a", ending="gave up"),
        Task("c", (), "q", 0, kind="c", ending="gave up"),
    )
    assert [task.duration_ns for task in with_drawn_durations([run])[0].tasks] == [5, 1, 7, 5, 7]
    gave_up, cancelled = replay(Records((run,))).replay.notes
    assert gave_up.startswith("2 of 5 tasks (40%, and 48% of the work) gave up")
    assert cancelled.startswith("1 of 5 tasks (20%, and 4% of the work) were cut short")


def test_a_plan_says_when_its_replay_is_partly_drawn():
    def conclusion(*tasks, traffic=1):
        model = replay(Records((run_of(*tasks),) * 4))
        return issue_sim.plan(model.with_traffic(traffic), "max<=1").conclusion

    ran, gave_up = Task("a", (), "p", 5), Task("b", (), "p", 0, ending="gave up")
    assert "no randomness" in conclusion(ran)
    for drawn in conclusion(ran, gave_up), conclusion(ran, traffic=0.5):
        assert "one random draw" in drawn and "no randomness" not in drawn


def test_a_task_holds_no_slot_and_does_not_queue_until_it_is_eligible():
    first = Task("a", (), "p", 2, started_ns=0, ended_ns=2)
    held = Task("b", ("a",), "p", 1, queued_ns=0, eligible_ns=9, started_ns=9, ended_ns=10)
    other = Task("c", ("a",), "p", 4, started_ns=2, ended_ns=6)
    assert wall_ns(first, held, other) == 10
    assert occupancy_of([run_of(first, held, other)])["p"].share_of_waiting_at(1) == 0


def test_a_task_that_gave_up_waited_and_held_nothing():
    ran = Task("a", (), "p", 4, started_ns=0, ended_ns=4, further_pools=("q",))
    use = occupancy_of([run_of(ran, Task("b", (), "p", 0, ended_ns=3, ending="gave up"))])
    assert (use["p"].peak(), use["p"].share_of_waiting_at(1), use["q"].peak()) == (1, 1, 1)
