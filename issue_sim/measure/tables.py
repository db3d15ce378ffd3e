"""The NumPy tables of what was played or recorded, and step functions over their times.

Times are nanoseconds in floats, since a replication may outlast the 292 years that 64 bits hold.
"""

from dataclasses import dataclass, field
from math import inf
from typing import Any, NamedTuple, Self, get_args

import numpy as np
from numpy.typing import NDArray

from issue_sim.backends.work import Sizes
from issue_sim.model import Floats, Ints, PortModel
from issue_spec.limits import RateLimit, RunStatus
from issue_spec.trace import PortTrace

Flags = NDArray[np.bool_]
Numbers = NDArray[Any]

STATUSES: tuple[str, ...] = get_args(RunStatus)
DTYPES = {Ints: np.int64, Floats: np.float64, Flags: np.bool_}


class RunTable(NamedTuple):
    """A row for each run, by replication and then in order of ending."""

    arrival_ns: Floats  # on its replication's own clock
    wall_ns: Floats
    waited_ns: Floats  # in queues on its critical path, if paths were read
    status: Ints
    workload: Ints
    tenant: Ints  # or -1
    tag: Ints
    succeeded: Flags  # or only failed as in the record: see `RunScript.as_recorded`
    shed: Flags  # It did not succeed after a port had turned one of its ops away.
    nested: Flags
    measured: Flags  # It came after the warm-up.
    counted: Flags  # It is measured, and does not run inside an op of a model.


class VisitTable(NamedTuple):
    """A row for each time that an op joined a port's queue. `run` is a row of the runs."""

    run: Ints
    port: Ints
    queued_ns: Floats
    issued_ns: Floats  # or when it left the queue unissued
    freed_ns: Floats
    slots: Floats  # In a batch, the first op holds the one slot until the last has ended.
    batch: Ints  # its number at the port, or 0


class SpendTable(NamedTuple):
    """What the visits in these rows were charged of one unit."""

    visit: Ints
    amount: Floats


class WaitTable(NamedTuple):
    """A row for each measured op at each of its ports, with its wait over all its attempts."""

    run: Ints
    port: Ints
    wait_ns: Floats
    gave_up: Flags  # It was refused, or met its run's deadline in the queue.
    first_port: Flags


@dataclass
class PortLog:
    """One port's limits. `sizes` are (time, size) readings, in any order."""

    name: str
    sizes: list[tuple[float, float]] = field(default_factory=list)
    rates: dict[RateLimit, None] = field(default_factory=dict)
    limits_keys: bool = False
    shares_ops: bool = False  # Some of its ops need another port too.
    was_held: bool = False
    first_ns: float = inf
    last_ns: float = -inf

    def add_recorded(self, port: PortTrace, start_ns: int, end_ns: int) -> None:
        """Note the port as a recorded run found it, and what changed it during that run."""
        self.first_ns, self.last_ns = min(self.first_ns, start_ns), max(self.last_ns, end_ns)
        self.sizes.append((start_ns, inf if port.slots is None else port.slots))
        for change in port.changes:
            size = inf if change.slots is None else change.slots
            self.sizes.append((start_ns + change.at_ns, size))
            self.was_held |= change.held_until_ns is not None
        for rate in port.rates:
            self.rates[rate] = None
        self.limits_keys |= bool(port.per_key)

    def add_played(self, port: PortModel, sizes: Sizes | None, offset_ns: int, end_ns: int) -> None:
        """Note a model's port for one replication. It has `sizes` if it autoscales."""
        self.rates, self.limits_keys = dict.fromkeys(port.rates), bool(port.per_key)
        if sizes:
            self.sizes += [(offset_ns + at, size) for at, size in sizes if at <= end_ns]
        elif port.schedule:
            now = 0
            while now <= end_ns:
                size, following = port.schedule.at(now)
                self.sizes.append((offset_ns + now, size))
                now = following
        else:
            self.sizes = [(0, port.slots or inf)]


class Steps(NamedTuple):
    """A step function: `levels[n]` from `times[n]` on, and the first level before that."""

    times: Numbers
    levels: Numbers

    @classmethod
    def of_spans(cls, starts: Numbers, ends: Numbers, weights: Numbers) -> Self:
        """The weight of the spans that are open at each time, such as the slots in use."""
        before = starts.min() - 1 if len(starts) else 0
        times = np.concatenate([[before], starts, ends])
        order = times.argsort(kind="stable")  # This sort is quick on what is nearly in order.
        times, levels = times[order], np.concatenate([[0], weights, -weights])[order].cumsum()
        is_last = np.append(np.diff(times) > 0, True)
        is_last[0] = True  # Past 104 days, a float cannot tell the time before from the first.
        return cls(times[is_last], levels[is_last])

    @classmethod
    def of_readings(cls, readings: list[tuple[float, float]]) -> Self:
        """The most recent of these (time, level) readings."""
        times, levels = np.array(readings, float).T
        order = times.argsort(kind="stable")
        return cls(times[order], levels[order])

    @property
    def peak(self) -> int:
        """The highest level. Work that takes no time still needs one slot."""
        return max(1, int(self.levels.max()))

    def _places(self, times: Numbers) -> Ints:
        return np.maximum(self.times.searchsorted(times, "right") - 1, 0)

    def at(self, times: Numbers) -> Numbers:
        """The level at each of these times."""
        return self.levels[self._places(times)]

    def area_until(self, times: Numbers) -> Floats:
        """The integral from the first step to each of these times."""
        levels, places = self.levels.astype(float), self._places(times)
        at_steps = np.concatenate([[0], np.cumsum(levels[:-1] * np.diff(self.times))])
        return np.asarray(at_steps[places] + levels[places] * (times - self.times[places]))

    def areas(self, begins: Numbers, ends: Numbers) -> Floats:
        """The integral over each of these spans."""
        before, after = self.area_until(np.array([begins, ends]))
        return np.asarray(after - before)

    def share_above(self, level: float) -> float:
        """The share of the whole area that lies above this level."""
        lengths, levels = np.diff(self.times).astype(float), self.levels[:-1]
        return float(lengths @ np.maximum(levels - level, 0) / (lengths @ levels or 1))
