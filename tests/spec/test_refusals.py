"""An input that cannot happen is refused and changes nothing."""

import pickle

import pytest

from issue_spec.limits import RetryPolicy
from issue_spec.machine import (
    Port,
    Refused,
    snapshot,
)
from tests.spec.desk import Desk


def busy_desk():
    """At time 5, with an op or a run in nearly every state."""
    desk = Desk(p=1, lent=Port(1, "lent", adopted=True), varying=Port(0, "v", largest=2))
    desk.add(
        "running@p queued@p blocked(running) waiting preparing spoiled resting asking@lent done",
        running={"timeout_ns": 7},
        resting={"retry": RetryPolicy(2, 10)},
    )
    desk.add("x", "new").add("y", "paused").add("z", "ended")
    desk.add("late@lent", "slow", late={"timeout_ns": 1})
    desk.play("0 start slow, 0 grant late")
    desk.play(
        "0 start, 0 start paused, 0 start ended, 1 pause y, 1 finish z, 1 request waiting,"
        "1 request preparing, 1 prepare preparing, 1 request spoiled, 1 prepare spoiled,"
        "1 broke spoiled#0, 1 wake late.timeout, 2 fail resting, 5 finish done"
    )
    return desk


def state_of(desk):
    scheduler = desk.scheduler
    parts = [snapshot(run) for run in desk.runs.values()], desk.ports
    return pickle.dumps((parts, scheduler.now, scheduler.actions, scheduler.dirty))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("6 start", "the run has started already"),
        ("6 abort ended", "the run has ended"),
        ("6 recall paused", "the run has not succeeded"),
        ("6 recall", "the run has not succeeded"),
        ("6 resume", "the run is not suspended"),
        ("6 abandon ended", "the run is not suspended"),
        ("6 finish queued", "op 1 is queued, not running"),
        ("6 finish done", "op 8 is retired, not running"),
        ("6 fail blocked", "op 2 is blocked, not running"),
        ("6 blame resting", "op 6 is backoff, not running"),
        ("6 spent queued 1 tokens", "op 1 is queued, not running"),
        ("6 request done", "op 8 is retired, not running"),
        ("6 prepare done", "op 8 is retired, not running"),
        ("6 finish waiting", "the op has requests that are not prepared"),
        ("6 finish preparing", "the op has requests that are not prepared"),
        ("6 finish spoiled", "the op has requests that are not prepared"),
        ("6 fail preparing", "a prepare of the op is under way"),
        ("6 prepare preparing", "a prepare of the op is under way"),
        ("6 fail running aborted", "the run is not aborted or cancelled"),
        ("6 wake running.timeout", "the timer is not set, or not due"),
        ("6 finish late", "the attempt has timed out"),
        ("6 launch queued", "op 1 is queued, not running"),
        ("6 returned queued", "op 1 is queued, not running"),
        ("6 done waiting#0", "no participant is being called for this entry"),
        ("6 done spoiled#0", "no participant is being called for this entry"),
        ("6 wake resting", "the timer is not set, or not due"),
        ("6 grant late", "the lease is not being asked for"),
        ("6 deny late", "the lease is not being asked for"),
        ("6 rates lent 1/5", "an adopted port has no rates"),
        ("6 resize varying 3", "the port cannot have this size"),
        ("6 resize varying -1", "the port cannot have this size"),
        ("6 resize p 0", "the port cannot have this size"),
        ("6 resize lent 2", "the port cannot have this size"),
        ("6 hold p -1", "the port cannot be so held"),
        ("6 hold lent 1", "the port cannot be so held"),
        ("6 full p k", "the port is not shared"),
        ("4 start new", "time cannot go back"),
        ("4 finish running", "time cannot go back"),
        ("4 spent running 1 tokens", "time cannot go back"),
        ("4 done preparing#0", "time cannot go back"),
    ],
)
def test_s1_a_refused_input_changes_nothing(given, message):
    desk = busy_desk()
    before = state_of(desk)
    with pytest.raises(Refused) as refusal:
        desk.give(given)
    assert str(refusal.value) == message
    assert state_of(desk) == before


@pytest.mark.parametrize("op", [-1, 1])
def test_an_op_that_the_run_lacks_is_refused(op):
    desk = Desk().add("a").follow("0 start | issue a")
    with pytest.raises(Refused, match=f"^the run has no op {op}$"):
        desk.scheduler.finish(desk.runs["run"], op, 1)


def test_another_runs_entry_is_refused():
    desk = busy_desk()
    with pytest.raises(Refused, match="no participant"):
        desk.scheduler.called(desk.runs["paused"], desk.entries["preparing#0"][1], 6, True)


def test_a_cleared_timer_is_refused():
    desk = busy_desk()
    desk.play("6 abort")
    with pytest.raises(Refused, match="not set"):
        desk.give("12 wake resting")
