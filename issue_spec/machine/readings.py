"""What a port's queue looks like from outside. Nothing here changes it, so any thread may ask."""

from itertools import islice

from issue_spec.machine.records import Obstacle, Port
from issue_spec.machine.rules import queues


def waiting_for(port: Port) -> Obstacle | None:
    """What holds the port's head up. Ops that only wait for their batch to fill are no head."""
    if port.adopted:
        return "slots" if port.pending else None
    if queues.is_plain(port):
        return "slots" if len(port.queue.line) > port.queue.stale else None
    return port.obstacle if port.pending else None


def oldest_wait(port: Port, now: int) -> int:
    """How long the op that has waited longest has done so. It is the first of some line."""
    firsts = [(run, op) for _, _, run, op in queues.firsts(port)]
    for group in list(port.groups.values()):
        firsts += islice(group.ops, 1)
    for run in list(port.runs) if port.adopted else ():
        firsts += [(run, op) for op, lease in list(run.leases.items()) if lease.port is port][:1]
    return max(now - min([run.origin + run.queued_at[op] for run, op in firsts], default=now), 0)
