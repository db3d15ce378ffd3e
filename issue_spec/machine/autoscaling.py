"""How large a port is to be, given what its ops ask for. A back end applies that with `resize`."""

from collections import deque
from dataclasses import dataclass

from issue_spec.machine.records import Port
from issue_spec.machine.rules import queues


@dataclass(frozen=True, slots=True)
class Autoscale:
    """Slots are added while ops wait, usable after `startup_ns`, and dropped after `idle_ns`."""

    min: int
    max: int
    startup_ns: int = 0
    idle_ns: int = 0


class Autoscaler:
    """One port's slots: those that are `usable`, and with those still starting, all that `exist`.

    A start is never called off. Work takes the slot that was used last, so the others grow idle.
    """

    def __init__(self, policy: Autoscale) -> None:
        self.policy = policy
        self.usable = self.exist = policy.min
        self._starting: deque[tuple[int, int]] = deque()  # when they are usable, and how many
        self._idle: deque[tuple[int, int]] = deque()  # since when, and how many
        self._idle_count = 0

    def decide(self, wanted: int, now: int) -> int | None:
        """Ops hold or wait for `wanted` slots. Return when to decide again, if that stays so."""
        policy = self.policy
        if (missing := min(wanted, policy.max) - self.exist) > 0:
            self._starting.append((now + policy.startup_ns, missing))
            self.exist += missing
        while self._starting and self._starting[0][0] <= now:
            self.usable += self._starting.popleft()[1]
        self._set_idle(max(self.usable - max(wanted, policy.min), 0), now)
        while self._idle and self._idle[0][0] + policy.idle_ns <= now:
            dropped = self._idle.popleft()[1]
            self._idle_count -= dropped
            self.usable -= dropped
            self.exist -= dropped
        dues = [self._starting[0][0]] if self._starting else []
        dues += [self._idle[0][0] + policy.idle_ns] if self._idle else []
        return min(dues, default=None)

    def _set_idle(self, count: int, now: int) -> None:
        while self._idle_count > count:
            since, slots = self._idle.pop()
            self._idle_count -= slots
            if self._idle_count < count:
                self._idle.append((since, count - self._idle_count))
                self._idle_count = count
        if self._idle_count < count:
            self._idle.append((now, count - self._idle_count))
            self._idle_count = count


def slots_wanted(port: Port, most: int) -> int:
    """The slots that ops hold or queue for here, or `most` if they are more. A batch wants one."""
    wanted = port.active
    if port.pending and not (port.batches or port.groups) and wanted + port.pending >= most:
        return most  # This spares a walk along a long queue.
    groups = set(port.groups.values())
    for _, _, run, op in queues.entries(port) if port.pending else ():
        if op in run.groups:
            groups.add(run.groups[op])
        else:
            wanted += run.terms[op].slots
    return min(wanted + len(groups), most)
