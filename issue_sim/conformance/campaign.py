"""The runtime and the simulator on seeded cases: against the reference model, and each other."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from operator import or_
from random import Random
from typing import Any, cast

import issue_sim
from issue_sim.conformance.cases import play_case
from issue_sim.conformance.choices import Keys, model_keys
from issue_sim.conformance.lockstep import Divergence, Lockstep
from issue_sim.conformance.reference.steps import Rules
from issue_sim.conformance.runtime_backend import RuntimeBackend
from issue_sim.conformance.shrinking import kind_of, simpler
from issue_sim.conformance.simulator_backend import SimulatorBackend
from issue_spec import Trace, check_traces

# The rules of docs/spec.md for which the reference model counts a rare situation.
_COUNTED = (
    "B1 B2 B3 B4 B5 B6 B7 B8 G2 G3 I1 I2 I3 I4 I5 I7 J2 J3 J4 J5 J6 J7 K1 K2 K3 K4 K5 K6 K7 K8 "
    "L1 L2 L3 L4 L5 L6 L7 L8 L10 L11 P1 P2 P3 P4 S2 S3 S4 S5 S6 S7 S8 U1 U2 U3 U4 U5"
)
COUNTED_RULES = _COUNTED.split()
_MODEL_EVERY = 4
# With everything on, few runs live long enough for the rarer meetings, so these leave much out.
_FOCUSED = (
    "BATCHES BATCH_CAPS FAN_OUT RATES RESERVES PRIORITIES KEYS NEW_RATES TIMEOUTS RETRIES",
    "BATCHES BATCH_CAPS FAN_OUT RATES RETRIES",
    "KEYS RATES BUCKETS HEADROOM NEW_RATES FAN_OUT CLAIMS COMPUTED_CLAIMS RESIZE",
    "KEYS FAN_OUT RETRIES",
    "EFFECTS ON_THE_SPOT TIMEOUTS DEADLINES ABORT RETRIES FALLBACKS",
    "BATCHES FAN_OUT CANCEL DEADLINES SHEDDING PAUSES FALLBACKS",
    "SEVERAL_PORTS KEYS PRIORITIES CLAIMS RESIZE SHEDDING HOLDS RATES NEW_RATES",
    "UNDO UNDO_POLICY EFFECTS ON_THE_SPOT SEVERAL_PORTS KEYS RETRIES SUSPEND DEADLINES",
    "HALT ABORT EFFECTS PAUSES",
    "HALT PAUSES",
    # Plain graphs take short cuts in the spec and in both back ends.
    "BASIC",
)


def rules_of_case(seed: int) -> Rules:
    """In turn: every rule, a focused mix, and a random half."""
    random = Random(seed)
    half = [rule for rule in Rules.EXTENDED if random.random() < 0.5]
    focused = [Rules[name] for name in random.choice(_FOCUSED).split()]
    return reduce(or_, ([Rules.EXTENDED], focused, half)[seed % 3], Rules.BLAME)


def check_case(seed: int) -> set[tuple[str, str]]:
    """Play the seed's steps, and for some seeds a model. Returns each rule and situation met."""
    with OurLockstep(SimulatorBackend, RuntimeBackend, rules=rules_of_case(seed)) as lockstep:
        play_case(lockstep, seed)
    if seed % _MODEL_EVERY == 0:
        check_model(model_keys(seed))
    return set(lockstep.judge.world.reached)


def rules_reached(seed: int) -> set[str]:
    """The rules for which `check_case` met a situation."""
    return {rule for rule, _ in check_case(seed)}


class OurLockstep(Lockstep):
    """Our back ends also leave traces, which must be equal and lawful."""

    def finish(self) -> None:
        super().finish()
        simulated, real = [
            [backend.traces[run] for run in sorted(backend.traces)]
            for backend in cast(list[SimulatorBackend | RuntimeBackend], self.backends)
        ]
        try:
            assert_equal(list(map(_without_ids, simulated)), list(map(_without_ids, real)))
            assert_lawful(simulated)
        except Divergence as divergence:
            divergence.add_note(self.steps_so_far())
            raise


def _without_ids(trace: Trace) -> Trace:
    """Each back end makes up its own."""
    ports = {name: replace(port, id=None) for name, port in trace.ports.items()}
    inside = trace.inside and replace(trace.inside, run="")
    ops = {
        label: replace(op, batch=replace(op.batch, serial=0)) if op.batch else op
        for label, op in trace.ops.items()
    }
    return replace(trace, ports=ports, ops=ops, id=None, inside=inside)


def assert_equal(simulated: Sequence[Trace], real: Sequence[Trace]) -> None:
    """Raises a `Divergence` that names the first place where they differ."""
    if list(simulated) != list(real):
        place, one, other = _first_difference(
            "traces", [trace.to_dict() for trace in simulated], [trace.to_dict() for trace in real]
        )
        message = f"The simulator and the runtime differ at {place}: {one} against {other}"
        raise Divergence(message, rule="equal traces")


def _first_difference(place: str, one: Any, other: Any) -> tuple[str, Any, Any]:
    if isinstance(one, list) and isinstance(other, list):
        one, other = dict(enumerate(one)), dict(enumerate(other))
    if isinstance(one, dict) and isinstance(other, dict):
        for key in one | other:
            if one.get(key) != other.get(key):
                return _first_difference(f"{place}[{key!r}]", one.get(key), other.get(key))
    return place, one, other


def assert_lawful(traces: Sequence[Trace]) -> None:
    """Raises a `Divergence` for the first law that these runs, all of one clock, break."""
    for violation in check_traces(traces, complete=True):
        raise Divergence(f"Run {violation.run} breaks a law: {violation}", rule=violation.rule)


def check_model(keys: Keys) -> None:
    """The model has one lawful trace on both back ends. If not, its smallest part that has none."""
    if (found := _error_of(keys)) is None:
        return
    cuts = simpler(keys)
    while (cut := next(cuts, None)) is not None:  # Most are no valid model.
        if (error := _error_of(cut)) and kind_of(error) == kind_of(found):
            keys, found, cuts = cut, error, simpler(cut)
    found.add_note(f"The model, as a JSON file:\n{json.dumps(keys)}")
    raise found


def _error_of(keys: Keys) -> Exception | None:
    try:
        model = issue_sim.from_dict(keys)
        traces = issue_sim.simulate(model)
        assert_equal(traces, issue_sim.rehearse(model))
        assert_lawful(traces)
    except Exception as error:
        return error
    return None
