"""Watching ports and runs from outside: `scoreboard` and `observe`."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Self, cast

from issue_runtime.api import arguments
from issue_runtime.api.events import Observer
from issue_runtime.api.options import Rate
from issue_runtime.dispatch.dispatcher import live_runs
from issue_runtime.dispatch.leases import AdoptedLimiter
from issue_runtime.engine import observers
from issue_runtime.engine.state import RunState
from issue_runtime.errors import Misuse
from issue_runtime.ports import OPEN, Port
from issue_spec import machine
from issue_spec.limits import NS_PER_SECOND


class _Wait:
    """These are no fields of a load, which `==` and `astuple` take for its three counts."""

    waiting_for: machine.Obstacle | None = None
    oldest_wait: float = 0.0
    headroom: Mapping[Rate, float] = MappingProxyType({})


@dataclass(frozen=True)
class PortLoad(_Wait):
    """Slots in use, ops that wait, and the size (None if unbounded).

    `waiting_for` is what holds up the next op, and `oldest_wait` is in seconds. `headroom` is how
    much more each rate allows now.
    """

    active: int
    pending: int
    max: int | None


def scoreboard(ports: Mapping[str, Port]) -> dict[str, PortLoad]:
    """Each port's load at this moment. An adopted limiter's includes that of its other users."""
    return {name: _load_of(port) for name, port in ports.items()}


def _load_of(port: Port) -> PortLoad:
    if port is OPEN:
        stand_ins = [run.open_port for run in cast(list[RunState], live_runs())]
        return PortLoad(sum(one.active for one in stand_ins if one is not None), 0, None)
    binding = port._binding
    binding.release_if_dead()
    spec, lessor, now = binding.spec, binding.lessor, binding.now()
    load, waiting_for = PortLoad(spec.active, spec.pending, spec.slots), machine.waiting_for(spec)
    left = {meter.rate: meter.headroom(now) for meter in spec.meters}
    if isinstance(lessor, AdoptedLimiter):
        limiter = lessor.limiter
        load = PortLoad(limiter.borrowed_tokens, limiter.statistics().tasks_waiting, lessor.size())
    elif lessor is not None:
        waiting_for = lessor.waiting_for() if waiting_for == "server" else waiting_for
        heard = lessor.headroom()
        left = {rate: min(own, heard.get(rate, own)) for rate, own in left.items()}
    headroom = {
        Rate(rate.limit, rate.per_ns / NS_PER_SECOND, rate.unit, rate.reserve, rate.burst): amount
        for rate, amount in left.items()
    }
    oldest_wait = machine.oldest_wait(spec, now) / NS_PER_SECOND
    vars(load).update(waiting_for=waiting_for, oldest_wait=oldest_wait, headroom=headroom)
    return load


class Observation:
    """What `observe` gives. It lasts until `stop`, or the end of a `with` block."""

    def __init__(self, observer: Observer, among: dict[object, Observer]) -> None:
        self._among = among
        among[self] = observer

    def stop(self) -> None:
        """Tell the observer nothing of the runs that start from now on."""
        self._among.pop(self, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *raised: object) -> None:
        self.stop()


def observe(observer: Observer, *, port: Port | None = None) -> Observation:
    """Tell the observer of every run that starts from now on, or only of the ops on `port`."""
    arguments.function("an observer", observer)
    if not isinstance(port, Port | None):
        raise TypeError(f"port must be a Port, or None for the whole process, not {port!r}")
    if port is OPEN:
        raise Misuse("OPEN cannot be observed; give these ops a Port(None) of their own")
    return Observation(observer, observers.everywhere if port is None else port._binding.observers)
