"""A port with `max_pending` sheds the ops that find its queue full, and no others."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from issue_spec.laws.run import Run, Violation
from issue_spec.laws.timeline import Level
from issue_spec.laws.usage import Key, Usage, Visit


class Crowd:
    """How many ops of other runs waited with an op's key, at its priority or a higher one."""

    def __init__(self, spans: Iterable[tuple[Visit, int, int]]) -> None:
        grouped: defaultdict[Key | Run, defaultdict[int, list[tuple[int, int, int]]]]
        grouped = defaultdict(lambda: defaultdict(list))
        for visit, since_ns, until_ns in spans:
            for whose in (visit.run.trace.key, visit.run):
                grouped[whose][visit.priority].append((since_ns, until_ns, 1))
        self._levels = {
            whose: {priority: Level.of_spans(own) for priority, own in by_priority.items()}
            for whose, by_priority in grouped.items()
        }

    def around(self, visit: Visit, at_ns: int) -> int:
        return self._count(visit.run.trace.key, visit, at_ns) - self._count(visit.run, visit, at_ns)

    def _count(self, whose: Key | Run, visit: Visit, at_ns: int) -> int:
        levels = self._levels.get(whose, {}).items()
        return int(sum(level.at(at_ns) for priority, level in levels if priority >= visit.priority))


def full_queues_shed(usage: Usage) -> Iterator[Violation]:
    """K3. Which port had an op on several in its queue, no trace says."""
    visits = [visit for visit in usage.waits if not visit.is_undo]
    single = [visit for visit in visits if not visit.is_on_several]
    if all(it.port.trace.max_pending is None and it.op.refusal != "queue_full" for it in single):
        return
    surely = Crowd((visit, visit.queued_ns + 1, visit.left_ns) for visit in single)
    perhaps = Crowd((visit, visit.queued_ns, visit.left_ns + 1) for visit in visits)
    for visit in single:
        limit, name = visit.port.trace.max_pending, visit.port.name
        if visit.op.refusal == "queue_full" and visit.attempt is visit.run.visits[visit.label][-1]:
            has_room = limit is None or (
                usage.complete and perhaps.around(visit, visit.left_ns) < limit
            )
            if has_room or visit.issued:
                message = f"was shed though the queue of {name!r} had room, unless runs are missing"
                yield visit.broke("K3", visit.left_ns, message)
        elif limit is not None and visit.queued_ns < visit.left_ns:
            count = surely.around(visit, visit.queued_ns)
            if count >= limit:
                message = f"waited behind {count} ops of other runs on {name!r}, and was not shed"
                yield visit.broke("K3", visit.queued_ns, message)
