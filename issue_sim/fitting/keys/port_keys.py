"""The keys of the model's ports."""

from collections import defaultdict
from collections.abc import Mapping

from issue_sim.fitting.document import Noted, Table, about, as_name, exactly, figure
from issue_sim.fitting.evidence import Evidence
from issue_sim.model.parts import OPEN
from issue_sim.model.script import PortScript
from issue_spec.limits import RateLimit


def port_keys(ports: Mapping[str, PortScript], evidence: Evidence, traffic: bool) -> Table:
    """The table of each of these ports that needs one. With `traffic`, their use could grow."""
    sizes: dict[str, set[int | None]] = defaultdict(set)
    for run in evidence.runs:
        for name, port in run.ports.items():
            sizes[name].add(port.slots)
    tables = {}
    for name, port in ports.items():
        keys: Table = {}
        use, known = evidence.uses.get(name), sorted(filter(None, sizes[name]))
        if port.slots:
            inferred = "inferred: tasks waited while so many were in use"
            keys["slots"] = Noted(port.slots, inferred if use else "")
        if name in evidence.not_for_sale:
            keys["price"] = Noted(0, "it only limits tasks that run elsewhere")
        limits = {"per_key": port.per_key, "max_pending": port.max_pending}
        keys |= {key: limit for key, limit in limits.items() if limit is not None}
        if port.rates:
            keys["rates"] = list(map(_rate, port.rates))
        if overhead_ns := evidence.overheads.by_pool.get(name):
            keys["overhead"] = Noted(about(overhead_ns), evidence.overhead_source)
        if len(known) == len(sizes[name]):
            keys["recorded_slots"] = Noted([known[0], known[-1]], "other sizes get a warning")
        if slowdown := evidence.slowdowns.get(name):
            factors = {str(n): figure(f) for n, f in zip(*slowdown, strict=True)}
            keys["slowdown"] = Noted(factors, "by slots in use")
        if traffic and name in evidence.usages and (keys or name != OPEN):
            keys["recorded_use"] = Noted(evidence.usages[name].peak, "more gets a warning")
        never_full = use and not use.full and f"Never seen full, with up to {use.peak:,} in use."
        if keys or name != OPEN:
            tables[as_name(name)] = Noted(keys, never_full or "")
    return tables


def _rate(rate: RateLimit) -> Table:
    limit = round(rate.limit) if rate.limit == round(rate.limit) else rate.limit
    keys: Table = {"limit": limit, "per": exactly(rate.per_ns)}
    if rate.unit is not None:
        keys["unit"] = as_name(rate.unit)
    return {**keys, "reserve": rate.reserve} if rate.reserve else keys
