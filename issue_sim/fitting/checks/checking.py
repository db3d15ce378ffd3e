"""The model beside a replay of the history itself, at the recorded sizes and at others."""

from collections.abc import Iterator, Sequence
from math import ceil

import numpy as np

from issue_sim.fitting.arrays import Floats
from issue_sim.fitting.checks.agreement import End, mean_and_p95, simulated
from issue_sim.fitting.checks.history_replay import Replay, period_of
from issue_sim.fitting.document import as_name
from issue_sim.fitting.evidence import Evidence
from issue_sim.fitting.replays import Sizes
from issue_sim.fitting.results import CLOSE, FEWEST_FOR_A_P95, Check, Verdict, relative_error
from issue_sim.model import Model
from issue_spec.limits import NS_PER_SECOND

_BUSIEST = 0.85  # Nearer to overload, run times depend on how long the history is.
_PARTS = 10
_CLOSER_LOOK = 6  # times the effort, before a difference is reported
_CHANCE = 3.5  # standard errors, and so many because the waits in a queue are skewed


def checks_of(
    model: Model,
    own_ends: list[End],
    replay: Replay,
    evidence: Evidence,
    seed: int,
    replications: int | None,
) -> Iterator[Check]:
    """From the fewest slots to the most. Sizes that the runs would overload are passed over."""
    for sizes in _sizes_to_try(model, replay, evidence):
        sized, own = model.with_slots(sizes), _is_own(model, sizes)
        if replay.overloaded(sized):
            continue
        replayed = replay.walls(sized)
        ends = own_ends if own else simulated(sized, seed, replications)
        if not replications and _verdict(replayed, ends, period_of(model)) != "agree":
            ends = simulated(sized, seed, None, _CLOSER_LOOK)
        figures = (*mean_and_p95(replayed), *mean_and_p95([end.wall_ns for end in ends]))
        verdict = _verdict(replayed, ends, period_of(model))
        yield Check(sizes, own, len(replayed), *figures, verdict)


def _is_own(model: Model, sizes: Sizes) -> bool:
    return all(model.ports[name].slots == slots for name, slots in sizes.items())


def _sizes_to_try(model: Model, replay: Replay, evidence: Evidence) -> list[Sizes]:
    """The smaller ones are near the use that was usual, since that is where a queue begins."""
    usages = {as_name(name): usage for name, usage in evidence.usages.items()}
    to_try: dict[str, list[int | None]] = {}
    for name, port in model.ports.items():
        known = port.slots or (usages[name].peak if name in usages else None)
        if port.built_in or not port.price or known is None:
            continue
        least = max(model.widest_claim(name), ceil(replay.loads[name] / _BUSIEST))
        while port.slowdown and least < known and replay.load_at(name, least) > _BUSIEST:
            least += 1
        tight = min(usages[name].usual if name in usages else known, ceil(0.7 * known))
        smaller = [min(known, max(least, slots)) for slots in (ceil(tight / 2), tight)]
        larger = [port.slots and times * max(port.slots, least) for times in (1, 2)]
        to_try[name] = [*smaller, port.slots, *larger]
    steps = dict.fromkeys(zip(*to_try.values(), strict=True)) or {(): None}
    return [dict(zip(to_try, step, strict=True)) for step in steps]


def _verdict(replayed: Sequence[int], ends: Sequence[End], period_ns: int) -> Verdict:
    """A history is one sample. It may differ from the model as much as the model's own parts do."""
    walls = np.array([end.wall_ns for end in ends], dtype=np.float64)
    length = period_ns or max(end.started_ns for end in ends) // _PARTS + 1
    keys = [(end.replication, end.started_ns // length) for end in ends]
    parts = np.unique(keys, axis=0, return_inverse=True)[1].ravel()

    def margin(values: Floats) -> float:
        """By how much the means of the model and of the history may differ by chance."""
        sums = np.bincount(parts, values - values.mean())
        variance = max(values.var(), sums @ sums / len(values) * len(sums) / max(1, len(sums) - 1))
        return _CHANCE * float(np.sqrt(variance * (1 / len(values) + 1 / len(replayed))))

    average, p95 = (NS_PER_SECOND * figure for figure in mean_and_p95(replayed))
    figures = [(walls.mean(), average, abs(walls.mean() - average) <= margin(walls))]
    if len(replayed) >= FEWEST_FOR_A_P95:
        ours = np.quantile(walls, 0.95, method="inverted_cdf")
        reach = margin((walls > ours).astype(np.float64))
        low, high = np.quantile(walls, np.clip([0.95 - reach, 0.95 + reach], 0, 1))
        figures.append((ours, p95, low <= p95 <= high))
    apart = [
        chance for ours, theirs, chance in figures if abs(relative_error(ours, theirs)) > CLOSE
    ]
    return "agree" if not apart else "unsure" if all(apart) else "disagree"
