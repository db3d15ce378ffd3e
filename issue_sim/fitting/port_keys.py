"""The keys of the model's ports."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from issue_sim.fitting.document import Noted, Table, about, as_name, exactly
from issue_sim.fitting.observed import ObservedRun
from issue_sim.fitting.pools import Use
from issue_sim.model.parts import OPEN
from issue_sim.model.script import PortScript
from issue_spec.limits import RateLimit


def latest_ports(runs: Sequence[ObservedRun]) -> dict[str, PortScript]:
    """Each port as the last of these runs to use it found it."""
    return {name: port for run in runs for name, port in run.ports.items()}


def port_keys(
    ports: Mapping[str, PortScript],
    runs: Sequence[ObservedRun],
    overheads: Mapping[str, Noted],
    uses: Mapping[str, Use],
) -> Table:
    """`runs` give the recorded range of sizes, and `uses` tell of pools with no stated size."""
    sizes: dict[str, set[int | None]] = defaultdict(set)
    for run in runs:
        for name, port in run.ports.items():
            sizes[name].add(port.slots)
    tables = {}
    for name, port in ports.items():
        keys: Table = {}
        use, known = uses.get(name), sorted(filter(None, sizes[name]))
        if port.slots:
            inferred = "inferred: tasks waited while so many were in use"
            keys["slots"] = Noted(port.slots, inferred if use else "")
        if port.rates:
            keys["rates"] = list(map(_rate, port.rates))
        if name in overheads:
            keys["overhead"] = Noted(about(overheads[name].value), overheads[name].comment)
        if len(known) == len(sizes[name]):
            keys["recorded_slots"] = Noted([known[0], known[-1]], "other sizes get a warning")
        unseen = use and not use.full and f"Never seen full, with up to {use.peak:,} in use."
        if keys or name != OPEN:
            tables[as_name(name)] = Noted(keys, unseen or "")
    return tables


def _rate(rate: RateLimit) -> Table:
    limit = round(rate.limit) if rate.limit == round(rate.limit) else rate.limit
    keys = {"limit": limit, "per": exactly(rate.per_ns)}
    return keys if rate.unit is None else {**keys, "unit": as_name(rate.unit)}
