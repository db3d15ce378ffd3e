"""One random case of each kind, by seed. The suite, the planted bugs and the soak all use these."""

from dataclasses import replace
from functools import reduce
from itertools import groupby
from operator import or_
from random import Random

import issue_sim
from issue_sim.backends.rehearsal import rehearse_script
from issue_sim.backends.simulator import play
from issue_sim.conformance import Lockstep, Rules, play_case
from issue_sim.conformance.runtime_backend import RuntimeBackend
from issue_sim.conformance.simulator_backend import SimulatorBackend
from issue_spec.laws import check_traces
from tests.conformance.models import random_model
from tests.conformance.scripts import MIXES, assert_as_judged, random_scenario, script_of

BACKENDS = (SimulatorBackend, RuntimeBackend)


def _rules(names):
    return reduce(or_, (Rules[name] for name in names.split()))


# With everything on, few runs live long enough for the rarer meetings, so these leave much out.
FOCUSED = (
    _rules("BATCHES FAN_OUT RATES RESERVES PRIORITIES KEYS NEW_RATES TIMEOUTS RETRIES"),
    _rules("BATCHES FAN_OUT CANCEL DEADLINES SHEDDING PAUSES FALLBACKS"),
    _rules("SEVERAL_PORTS KEYS PRIORITIES CLAIMS RESIZE SHEDDING HOLDS RATES NEW_RATES"),
    _rules("UNDO UNDO_POLICY EFFECTS ON_THE_SPOT SEVERAL_PORTS KEYS RETRIES SUSPEND DEADLINES"),
)
_BITS = [rule.value for rule in Rules.EXTENDED]


def extended_rules(seed):
    """In turn: every rule, a focused mix, and a random half."""
    random = Random(seed)
    half = Rules(sum(bit for bit in _BITS if random.random() < 0.5)) | Rules.BASIC
    return (Rules.EXTENDED, random.choice(FOCUSED), half)[seed % 3]


def stepped_case(seed, backends=BACKENDS, moves=40, laws=True, rules=None):
    """Back ends and the judge in lockstep. Returns the situations that the case reached."""
    rules = MIXES[seed % len(MIXES)] if rules is None else rules
    with Lockstep(*backends, rules=rules | Rules.BLAME) as lockstep:
        play_case(lockstep, seed, moves)
    assert_traces_agree(lockstep, laws)
    return lockstep.reached


def extended_case(seed, **options):
    return stepped_case(seed, rules=extended_rules(seed), **options)


def assert_traces_agree(lockstep, laws=True):
    runs = sorted(lockstep.judge.runs)
    first, *others = [[backend.traces[run] for run in runs] for backend in lockstep.backends]
    for traces in others:
        assert_equal([_without_ids(one) for one in first], [_without_ids(one) for one in traces])
    if laws and not _rates_came_back(lockstep):
        assert_lawful(first)


def _rates_came_back(lockstep):
    """Traces may not show that, and then the laws count issues that K7 has forgotten."""
    had = [(step.port, step.rates) for step, _ in lockstep.transcript if hasattr(step, "rates")]
    changes = [
        now for port in dict(had) for now, _ in groupby(each for each in had if each[0] == port)
    ]
    return len(set(changes)) < len(changes)


def timed_case(seed, laws=True, most_runs=3, rules=None):
    """A script full of ties, on the simulator, the runtime and the judge."""
    scenario = random_scenario(seed, most_runs, rules)
    script = script_of(scenario)
    traces = play(script)
    reached = assert_as_judged(scenario, traces)
    assert_equal(traces, rehearse_script(script))
    if laws:
        assert_lawful(traces)
    return reached


def extended_timed_case(seed, **options):
    return timed_case(seed, rules=extended_rules(seed), **options)


def model_case(seed, laws=True):
    """A model with every key, on the simulator and the runtime. Returns its traces."""
    model = issue_sim.from_dict(random_model(seed))
    traces = issue_sim.simulate(model)
    assert_equal(traces, issue_sim.rehearse(model))
    if laws:
        assert_lawful(traces)
    return traces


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


def _without_ids(trace):
    """Each back end makes up its own."""
    ports = {name: replace(port, id=None) for name, port in trace.ports.items()}
    inside = trace.inside and replace(trace.inside, run="")
    ops = {
        label: replace(op, batch=replace(op.batch, serial=0)) if op.batch else op
        for label, op in trace.ops.items()
    }
    return replace(trace, ports=ports, ops=ops, id=None, inside=inside)
