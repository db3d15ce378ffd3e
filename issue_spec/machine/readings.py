"""What a port's queue looks like from outside. Nothing here changes it, so any thread may ask."""

from issue_spec.machine.records import Obstacle, Port
from issue_spec.machine.rules import queues
from issue_spec.machine.states import QUEUED


def waiting_for(port: Port) -> Obstacle | None:
    """What holds the port's head up. Ops that only wait for their batch to fill are no head."""
    if port.adopted:
        return "slots" if port.pending else None
    if queues.is_plain(port):
        return "slots" if len(port.queue.line) > port.queue.stale else None
    return port.obstacle if port.pending else None


def oldest_wait(port: Port, now: int) -> int:
    """How long the op that has waited longest has done so."""
    waiting = [(run, op) for _, _, run, op in queues.entries(port)]
    for group in list(port.groups.values()):
        waiting += list(group.ops)[:1]
    if port.adopted:
        waiting += [(run, op) for run in list(port.runs) for op in list(run.leases)]
    since = [
        run.origin + run.queued_at[op]
        for run, op in waiting
        if run.states[op] is QUEUED and port in run.ports_of(op)
    ]
    return max(now - min(since, default=now), 0)
