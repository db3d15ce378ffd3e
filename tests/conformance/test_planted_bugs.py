"""`issue-sim conform` can fail: each of these bugs is planted, and must be caught.

A bug in the spec is in both back ends at once, so only the judge can see it.
With nothing planted, the same seeds pass in the random campaigns.
"""

import asyncio
from collections import defaultdict, deque
from contextlib import suppress
from dataclasses import fields, is_dataclass, replace

import pytest

import issue_runtime as issue
from issue_sim.backends.simulator import SimpyBackend
from issue_sim.conformance import (
    AddPort,
    Advance,
    BatchPlan,
    Divergence,
    Finish,
    Lockstep,
    OpPlan,
    RatePlan,
    SetHeadroom,
    SetRates,
    Start,
    UndoPlan,
    cases,
    play_case,
)
from issue_sim.conformance.campaign import rules_of_case
from issue_sim.conformance.runtime_backend import RuntimeBackend
from issue_sim.conformance.shrinking import Failing
from issue_sim.conformance.simulator_backend import SimulatorBackend
from issue_spec.limits import RetryPolicy
from issue_spec.machine import Act, Scheduler

SEEDS = range(100)


@pytest.fixture(autouse=True)
def unshrunk(monkeypatch):
    """Shrinking would take most of the time."""
    monkeypatch.setattr(cases, "smallest", lambda lockstep, found: Failing((), found))


@pytest.fixture
def wrap(monkeypatch):
    """`@wrap(owner, "name")` puts a function around another, which is its first argument."""

    def around(owner, name):
        sound = getattr(owner, name)
        return lambda bug: monkeypatch.setattr(owner, name, lambda *a, **k: bug(sound, *a, **k))

    return around


# In the spec


def a_failed_attempt_leaks_its_slot(wrap):
    @wrap(Scheduler, "fail")
    def _(sound, scheduler, run, op, *args, **options):
        if run.ports[op].slots is not None:
            run.ports[op].active += 1
        sound(scheduler, run, op, *args, **options)


def a_squash_too_wide(wrap):
    @wrap(Scheduler, "start")
    def _(sound, scheduler, run, now):
        run.on_fault = "halt"
        sound(scheduler, run, now)


def a_backoff_does_not_grow(wrap):
    @wrap(RetryPolicy, "wait_ns")
    def _(sound, policy, attempt, draw):
        return sound(policy, 1, draw)


def a_failed_commit_counts_as_done(wrap):
    @wrap(Scheduler, "called")
    def _(sound, scheduler, run, entry, now, ok, *args):
        sound(scheduler, run, entry, now, ok or entry.stage == "commit", *args)


IN_THE_SPEC = [
    a_failed_attempt_leaks_its_slot,
    a_squash_too_wide,
    a_backoff_does_not_grow,
    a_failed_commit_counts_as_done,
]


# In the simulator


def the_simulator_drops_a_completion(wrap):
    """What the spec answers when a run's third op settles is thrown away."""

    @wrap(SimpyBackend, "act")
    def _(sound, backend):
        actions = backend.scheduler.actions
        actions[:] = [action for action in actions if len(action[1].settled) != 3]
        sound(backend)


def the_simulator_starts_serially(wrap):
    """Each input starts one op at most."""
    backlogs = defaultdict(deque)

    @wrap(SimpyBackend, "act")
    def _(sound, backend):
        actions, backlog = backend.scheduler.actions, backlogs[backend]
        backlog.extend(action for action in actions if action[0] is Act.ISSUE)
        actions[:] = [action for action in actions if action[0] is not Act.ISSUE]
        if backlog:
            actions.append(backlog.popleft())
        sound(backend)


IN_THE_SIMULATOR = [the_simulator_drops_a_completion, the_simulator_starts_serially]


# In the runtime


def around_work(wrap, bug):
    @wrap(issue, "op")
    def _(sound, work, *deps, **options):
        async def faulty(ctx, *values):
            return await bug(lambda: work(ctx, *values))

        return sound(faulty, *deps, **options)


def the_runtime_swallows_an_error(wrap):
    async def bug(work):
        with suppress(Exception):
            return await work()

    around_work(wrap, bug)


def the_runtime_starts_serially(wrap):
    """Each op is awaited before the next one starts."""
    turns = defaultdict(asyncio.Lock)

    async def bug(work):
        async with turns[asyncio.get_running_loop()]:
            return await work()

    around_work(wrap, bug)


IN_THE_RUNTIME = [the_runtime_swallows_an_error, the_runtime_starts_serially]


def by_steps(backend, seeds=SEEDS):
    for seed in seeds:
        with Lockstep(backend, rules=rules_of_case(seed)) as lockstep:
            play_case(lockstep, seed)


@pytest.mark.parametrize("plant", IN_THE_SPEC + IN_THE_SIMULATOR + IN_THE_RUNTIME)
def test_a_bug_in_the_spec_or_in_a_back_end_is_caught(plant, wrap):
    plant(wrap)
    with pytest.raises(Divergence):
        by_steps(SimulatorBackend if plant in IN_THE_SIMULATOR else RuntimeBackend)


def test_a_task_that_outlives_its_run_is_caught(wrap):
    def bug(work):
        strays.append(asyncio.create_task(asyncio.sleep(3600)))
        return work()

    around_work(wrap, bug)
    strays = []
    with Lockstep(RuntimeBackend) as lockstep:
        lockstep.take(AddPort("p", 1))
        lockstep.take(Start(0, (OpPlan("a", "p"),)))
        with pytest.raises(Divergence, match="a task or a slot is left"):
            lockstep.take(Finish(0, "a"))
        lockstep.backends[0].loop.run_until_complete(strays[0])


OPTIONS = {
    AddPort: "per_key max_pending",
    RatePlan: "reserve burst",
    BatchPlan: "max_tokens",
    SetHeadroom: "",
    Start: "key deadline inside",
    UndoPlan: "parallel attempts backoff timeout",
    OpPlan: "other_ports max_wait after when always batch undo swallows computes_slots",
    SetRates: "",
}


def without(value, kind, option):
    """The step, with that option at its default wherever it comes up."""
    if isinstance(value, tuple):
        return tuple(without(item, kind, option) for item in value)
    if not is_dataclass(value):
        return value
    if isinstance(value, kind) and not option:
        return Advance(0)
    plain = {
        field.name: field.default
        if isinstance(value, kind) and field.name == option
        else without(getattr(value, field.name), kind, option)
        for field in fields(value)
    }
    return replace(value, **plain)


@pytest.mark.parametrize(
    ("kind", "option"), [(kind, name) for kind in OPTIONS for name in OPTIONS[kind].split(" ")]
)
def test_a_back_end_that_ignores_an_option_of_the_extended_rules_is_caught(kind, option):
    class Ignoring(SimulatorBackend):
        def take(self, step):
            return super().take(without(step, kind, option))

    with pytest.raises(Divergence):
        by_steps(Ignoring, range(500))
