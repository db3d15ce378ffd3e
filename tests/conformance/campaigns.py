"""One random case of each kind, by seed. The suite, the planted bugs and the soak all use these."""

from dataclasses import replace

from issue_sim.backends.rehearsal import rehearse_script
from issue_sim.backends.simulator import play
from issue_sim.conformance import Lockstep, Rules, play_case
from issue_sim.conformance.runtime_backend import RuntimeBackend
from issue_sim.conformance.simulator_backend import SimulatorBackend
from issue_spec.laws import check_traces
from tests.conformance.scripts import MIXES, assert_as_judged, random_scenario, script_of

BACKENDS = (SimulatorBackend, RuntimeBackend)


def stepped_case(seed, backends=BACKENDS, moves=40, laws=True):
    """Back ends and the judge in lockstep. Returns the situations that the case reached."""
    with Lockstep(*backends, rules=MIXES[seed % len(MIXES)] | Rules.BLAME) as lockstep:
        play_case(lockstep, seed, moves)
    assert_traces_agree(lockstep, laws)
    return lockstep.reached


def assert_traces_agree(lockstep, laws=True):
    runs = sorted(lockstep.judge.runs)
    first, *others = [[backend.traces[run] for run in runs] for backend in lockstep.backends]
    for traces in others:
        assert_equal(first, [_without_port_ids(trace) for trace in traces])
    if laws:
        assert_lawful(first)


def timed_case(seed, laws=True, most_runs=3):
    """A script full of ties, on the simulator, the runtime and the judge."""
    scenario = random_scenario(seed, most_runs)
    script = script_of(scenario)
    traces = play(script)
    reached = assert_as_judged(scenario, traces)
    assert_equal(traces, rehearse_script(script))
    if laws:
        assert_lawful(traces)
    return reached


def assert_equal(simulated, real):
    assert len(simulated) == len(real), "a run never ended"
    for number, (one, other) in enumerate(zip(simulated, real, strict=True)):
        if one != other:
            one, other = one.to_dict(), other.to_dict()
            key = next(key for key in one | other if one.get(key) != other.get(key))
            raise AssertionError(f"run {number}, {key}: {one.get(key)} against {other.get(key)}")


def assert_lawful(traces):
    violations = check_traces(traces, complete=True)
    assert not violations, violations


def _without_port_ids(trace):
    return replace(trace, ports={name: replace(p, id=None) for name, p in trace.ports.items()})
