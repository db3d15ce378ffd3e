"""The kit as its users meet it."""

import json
import re
from dataclasses import replace

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from issue_sim import conformance
from issue_sim.conformance import (
    Abort,
    AddPort,
    Answer,
    ConformanceMachine,
    Divergence,
    Event,
    Finish,
    Lockstep,
    OpPlan,
    Rules,
    SimulatorBackend,
    Start,
    play_case,
    write_cases,
)

TWO_OPS = Start(0, (OpPlan("a", "p"), OpPlan("b", "p")))


def reporting(change):
    """A sound back end whose reports are changed."""

    class Changed(SimulatorBackend):
        def take(self, step):
            return change(super().take(step))

    return Changed


def transcript(seed, rules=Rules.ALL):
    with Lockstep(rules=rules) as lockstep:
        play_case(lockstep, seed)
    return lockstep.transcript


def test_a_divergence_tells_what_differs_and_the_steps_that_led_there():
    with Lockstep(reporting(reversed)) as lockstep, pytest.raises(Divergence) as caught:
        lockstep.take(AddPort("p", 2))
        lockstep.take(TWO_OPS)
    assert str(caught.value).splitlines() == [
        "Changed diverged from the rules at step 2",
        "  issues, expected: issued 0/a, issued 0/b",
        "  issues, but seen: issued 0/b, issued 0/a",
        "The steps, each with what the rules expect:",
        "  1. AddPort('p', 2)",
        "  2. Start(0, (OpPlan('a', 'p'), OpPlan('b', 'p')))",
        "       -> issued 0/a, issued 0/b",
    ]


def test_orders_of_different_kinds_may_interleave_in_any_way():
    issues_first = reporting(lambda seen: sorted(seen, key=lambda event: event.kind != "issued"))
    with Lockstep(issues_first) as lockstep:
        lockstep.take(AddPort("p", 1))
        lockstep.take(TWO_OPS)
        assert lockstep.take(Finish(0, "a")) == [Event(0, "retired", "a"), Event(0, "issued", "b")]


@pytest.mark.parametrize(
    "change",
    [
        lambda event: event._replace(at=0),
        lambda event: event._replace(detail=()) if event.kind == "compensate" else event,
        lambda event: event._replace(detail=()) if event.kind == "squashed" else event,
        lambda event: event._replace(detail=event.detail[::-1]) if not event.name else event,
        lambda event: event._replace(kind="failed") if event.kind == "aborted" else event,
    ],
    ids=["time", "receipt", "cause", "rank of failures", "status"],
)
def test_every_part_of_an_event_is_compared(change):
    with pytest.raises(Divergence):
        for seed in range(100):
            with Lockstep(reporting(lambda seen: map(change, seen))) as lockstep:
                play_case(lockstep, seed)


def test_causes_are_not_asked_of_a_back_end_that_does_not_claim_them():
    blameless = reporting(lambda seen: [event._replace(detail=()) for event in seen])
    with Lockstep(blameless, rules=Rules.ABORT) as lockstep:
        lockstep.take(AddPort("p", 1))
        lockstep.take(TWO_OPS)
        assert lockstep.take(Abort(0)) == [Event(0, "squashed", "b")]


def test_a_slot_that_leaks_at_the_very_end_is_found_from_outside():
    class Leaky(SimulatorBackend):
        def run_ended(self, run):
            self.ports["p"].slots = 2
            super().run_ended(run)

    with Lockstep(Leaky) as lockstep:
        lockstep.take(AddPort("p", 3))
        lockstep.take(TWO_OPS)
        with pytest.raises(Divergence, match=r"issued 1/p\.3"):
            lockstep.finish()


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt], ids=["raises", "hangs"])
def test_a_back_end_that_does_not_return_is_closed_and_named_with_the_steps(error):
    closed = []

    class Broken:
        def take(self, step):
            raise error

        def close(self):
            closed.append(self)

    with pytest.raises(error) as caught, Lockstep(Broken) as lockstep:
        lockstep.take(AddPort("p", 1))
    assert "Broken did not return" in caught.value.__notes__[0]
    assert "1. AddPort('p', 1)" in caught.value.__notes__[0]
    assert len(closed) == 1


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (Finish(0, "b"), "'b' is not at work"),
        (Finish(0, "a", "raises_abort"), "not aborted"),
        (Finish(1, "a"), "no run 1"),
        (Answer(0, "a#0"), "no call"),
        (conformance.Resume(0), "not suspended"),
        (conformance.Resize("q", 1), "no port 'q'"),
        (conformance.Resize("p", 0), "1 or more"),
        (conformance.SetHeadroom("p", 0), "with a rate of that unit"),
        (conformance.Advance(-1), "go back"),
        (conformance.FinishBatch(), "no such batch"),
        (conformance.Together((Finish(0, "a"),)), "needs Rules.SAFETY"),
        (Start(1, TWO_OPS.ops, inside=(0, "a")), "not at work on the port 'open'"),
        (Start(1, (OpPlan("a", "p", fallback="z"),)), "no op 'z'"),
        (Start(1, (OpPlan("a", "p", other_ports=("p",)),)), "a port twice"),
        (Start(1, (OpPlan("a", "p", batch=conformance.BatchPlan(2, 1)),)), "needs one dep"),
        (Start(1, (OpPlan("a", "p", ("b",), fallback="b"), OpPlan("b", "p"))), "one op alone"),
        (conformance.Cancel(0), "needs an AsyncBackend"),
        (AddPort("p", 1), "already"),
        (TWO_OPS, "already"),
        (Start(1, (OpPlan("a", "q"),)), "no port 'q'"),
        (Start(1, (OpPlan("a", "p", ("z",)),)), "no op 'z'"),
        (Start(1, (OpPlan("a", "p"), OpPlan("a", "p"))), "twice"),
        (Start(1, (OpPlan("a", "p", fan_out="strict"),)), "needs a dep"),
        (Start(1, (OpPlan("a", "p", ("b",)), OpPlan("b", "p", ("a",)))), "cycle"),
    ],
)
def test_a_step_that_cannot_happen_is_refused_and_changes_nothing(step, cause):
    with Lockstep(SimulatorBackend) as lockstep:
        lockstep.take(AddPort("p", 1))
        lockstep.take(TWO_OPS)
        with pytest.raises(ValueError, match=cause):
            lockstep.take(step)
        lockstep.finish()


def test_a_machine_with_no_back_end_is_refused_since_it_could_not_fail():
    with pytest.raises(TypeError, match="backends"):
        ConformanceMachine()


def test_the_basic_rules_need_three_kinds_of_step_and_no_options():
    steps = [step for seed in range(100) for step, _ in transcript(seed, Rules.BASIC)]
    assert {type(step) for step in steps} == {AddPort, Start, Finish}
    for step in steps:
        match step:
            case AddPort(port, slots):
                assert step == AddPort(port, slots)
            case Start(run, ops):
                assert step == Start(run, tuple(OpPlan(op.label, op.port, op.deps) for op in ops))
            case Finish(run, op):
                assert step in (Finish(run, op), Finish(run, op, "fails"))


def test_each_member_of_rules_asks_for_something_by_itself():
    def features(rules):
        found = set()
        for step, events in [pair for seed in range(15) for pair in transcript(seed, rules)]:
            found |= {type(step), *re.findall(r"\w+=", repr(step))}
            found |= {"detail" for event in events if event.detail}
        return found

    basic = features(Rules.BASIC)
    assert [rule for rule in Rules.ALL if not features(rule) > basic] == []
    assert ~Rules.EXTENDED == Rules.SAFETY | Rules.FAIL_FAST | Rules.NO_IDLE_SLOT


def test_the_default_rules_ask_for_nothing_that_the_extended_ones_add():
    default = {"AddPort", "Start", "Finish", "PrepareNow", "Correct", "Answer", "Abort", "Resume"}
    default |= {"Abandon", "Advance", "Resize", "Hold", "OpPlan", "RatePlan", "rates", "unit"}
    default |= {"deps", "priority", "slots", "spend", "timeout", "attempts", "backoff", "fan_out"}
    default |= {"items", "on_fault", "window", "aborted", "ending", "effects", "pauses"}
    default |= {"catches", "ok", "new_signal", "halt"}
    steps = repr([step for seed in range(50) for step, _ in transcript(seed)])
    assert {*re.findall(r"(\w+)[(=]", steps), *re.findall(r"on_fault='(\w+)", steps)} == default


@settings(max_examples=30)
@given(st.data())
def test_the_strategies_make_steps_that_a_back_end_can_take(data):
    ports = data.draw(conformance.ports())
    names = [port.port for port in ports]
    start = data.draw(conformance.starts(ports=names))
    another = replace(start, run=1, ops=data.draw(conformance.graphs(ports=names)))
    with Lockstep(SimulatorBackend) as lockstep:
        for step in [*ports, start, another]:
            lockstep.take(step)
        lockstep.finish()
    assert set(lockstep.backends[0].traces) == {0, 1, 2}


@pytest.mark.parametrize("rules", [Rules.ALL, Rules.EXTENDED])
def test_cases_written_as_json_are_enough_to_check_a_back_end(tmp_path, rules):
    write_cases(tmp_path / "cases.jsonl", 50, rules=rules, seed=7)
    cases = [json.loads(line) for line in (tmp_path / "cases.jsonl").read_text().splitlines()]
    assert [case["seed"] for case in cases] == list(range(7, 57))
    for case in cases:
        backend = SimulatorBackend()
        for written in case["steps"]:
            step = msgspec.convert(written, getattr(conformance, written["step"]))
            seen = json.loads(json.dumps([event._asdict() for event in backend.take(step)]))
            assert sorted(seen, key=str) == sorted(written["expect"], key=str)


def test_a_seed_always_writes_the_same_cases(tmp_path):
    for name in "ab":
        write_cases(tmp_path / name, 5, rules=Rules.WINDOWS | Rules.HALT)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    assert json.loads((tmp_path / "a").read_text().splitlines()[0])["rules"] == ["WINDOWS", "HALT"]


def test_a_file_of_no_cases_is_refused_since_it_could_not_fail(tmp_path):
    with pytest.raises(ValueError, match="1 or more"):
        write_cases(tmp_path / "cases.jsonl", 0)
    assert not list(tmp_path.iterdir())
