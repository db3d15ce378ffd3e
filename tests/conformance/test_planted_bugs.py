"""The campaigns can fail: each of these bugs is planted, and must be caught.

A bug in the spec is in both back ends at once, so only the judge can see it. The runtime is used
for those, since its adapter does not run the spec's own check of its invariants.
"""

import asyncio
from collections import defaultdict, deque
from functools import partial

import pytest

from issue_runtime.engine.attempt import Attempt
from issue_sim.backends.simpy_backend import SimpyBackend
from issue_sim.backends.simulator import play
from issue_sim.conformance import AddPort, Divergence, Finish, Lockstep, OpPlan, Start, cases
from issue_sim.conformance.runtime_backend import RuntimeBackend
from issue_sim.conformance.shrinking import Failing
from issue_sim.conformance.simulator_backend import SimulatorBackend
from issue_spec.machine import (
    Act,
    BrokenInvariant,
    Phase,
    Port,
    Scheduler,
    State,
    journal,
    settling,
)
from tests.conformance.campaigns import stepped_case
from tests.conformance.scripts import assert_as_judged, random_scenario, script_of

SEEDS = range(100)


@pytest.fixture(autouse=True)
def unshrunk(monkeypatch):
    """Some of these bugs leave tasks behind in cases that only shrinking would try."""
    monkeypatch.setattr(cases, "smallest", lambda lockstep, found: Failing((), found))


@pytest.fixture
def wrap(monkeypatch):
    """`@wrap(owner, "name")` puts a function around another, which is its first argument."""

    def around(owner, name):
        sound = getattr(owner, name)
        return lambda bug: monkeypatch.setattr(owner, name, lambda *a, **k: bug(sound, *a, **k))

    return around


# In the spec


def last_in_first_out(wrap):
    class Stack(deque):
        append = deque.appendleft

    @wrap(Port, "__init__")
    def _(sound, port, *args, **options):
        sound(port, *args, **options)
        port.line = Stack()


def a_failed_attempt_leaks_its_slot(wrap):
    @wrap(Scheduler, "fail")
    def _(sound, scheduler, run, op, *args, **options):
        if run.ports[op].slots is not None:
            run.ports[op].active += 1
        sound(scheduler, run, op, *args, **options)


def a_squash_too_wide(wrap):
    @wrap(settling, "_blocked_behind")
    def _(sound, run, op):
        return {other for other, state in enumerate(run.states) if state is State.BLOCKED}


def forward_compensation(wrap):
    @wrap(journal, "in_journal_order")
    def _(sound, run):
        return sound(run)[:: -1 if run.phase is Phase.COMPENSATING else 1]


IN_THE_SPEC = [
    last_in_first_out,
    a_failed_attempt_leaks_its_slot,
    a_squash_too_wide,
    forward_compensation,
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


def the_runtime_drops_a_completion(wrap):
    """A run's third op returns, and the spec is not told."""
    dropped = []

    @wrap(Attempt, "_retire")
    def _(sound, attempt, value):
        if len(attempt.run.spec.settled) == 2:
            dropped.append(partial(sound, attempt, value))
        else:
            sound(attempt, value)

    # Once the case is over it is told after all, or the run's task could never end.
    @wrap(RuntimeBackend, "close")
    def _(sound, backend):
        for tell in dropped:
            backend.loop.call_soon(tell)
        dropped.clear()
        sound(backend)


def the_runtime_starts_serially(wrap):
    """Each op of a run is awaited before the next one starts."""
    turns = defaultdict(asyncio.Lock)

    @wrap(Attempt, "perform")
    async def _(sound, attempt):
        async with turns[attempt.run]:
            await sound(attempt)


IN_THE_RUNTIME = [the_runtime_drops_a_completion, the_runtime_starts_serially]


def by_steps(backend):
    for seed in SEEDS:
        stepped_case(seed, [backend], laws=False)


def by_timed_scripts():
    for seed in SEEDS:
        scenario = random_scenario(seed)
        assert_as_judged(scenario, play(script_of(scenario)))


def test_with_nothing_planted_nothing_is_caught():
    by_steps(SimulatorBackend)
    by_steps(RuntimeBackend)
    by_timed_scripts()


@pytest.mark.parametrize("plant", IN_THE_SPEC + IN_THE_RUNTIME)
def test_steps_on_the_runtime_catch(plant, wrap):
    plant(wrap)
    with pytest.raises(Divergence):
        by_steps(RuntimeBackend)


@pytest.mark.parametrize("plant", IN_THE_SIMULATOR)
def test_steps_on_the_simulator_catch(plant, wrap):
    plant(wrap)
    with pytest.raises(Divergence):
        by_steps(SimulatorBackend)


@pytest.mark.parametrize("plant", IN_THE_SPEC + IN_THE_SIMULATOR)
def test_timed_scripts_catch(plant, wrap):
    plant(wrap)
    with pytest.raises(AssertionError, match=r"the rules say|a run never ended"):
        by_timed_scripts()


def test_a_task_that_outlives_its_run_is_caught(wrap):
    @wrap(Attempt, "perform")
    def _(sound, attempt):
        strays.append(asyncio.create_task(asyncio.sleep(3600)))
        return sound(attempt)

    strays = []
    with Lockstep(RuntimeBackend) as lockstep:
        lockstep.take(AddPort("p", 1))
        lockstep.take(Start(0, (OpPlan("a", "p"),)))
        with pytest.raises(Divergence, match="a task or a slot is left"):
            lockstep.take(Finish(0, "a"))
        lockstep.backends[0].loop.run_until_complete(strays[0])


def test_the_specs_own_check_catches_a_leaked_slot(wrap):
    a_failed_attempt_leaks_its_slot(wrap)
    with pytest.raises(BrokenInvariant):
        by_steps(SimulatorBackend)
