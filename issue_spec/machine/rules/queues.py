"""The order in which a port serves: by priority, keys in turn, then by joining (L3, K1, K2, K8).

An op that leaves only makes its entry stale, so leaving costs the same however long the queue is.
"""

from bisect import insort
from collections import deque
from contextlib import suppress
from heapq import heapify, heappop, heappush

from issue_spec.machine.records import Key, Lane, Port, Queue, QueueEntry, Run


def is_live(entry: QueueEntry) -> bool:
    """Whether the entry's op still waits under this ticket."""
    return entry[2].tickets[entry[3]] == entry[1]


def is_plain(port: Port) -> bool:
    """Whether `line` is the whole queue, and slots are all that its ops wait for."""
    return port.plain and not port.queue.lanes and not port.queue.insisting


def push(port: Port, entry: QueueEntry) -> None:
    """Add an entry. One that moves here from another port may be older than the last."""
    queue = port.queue
    _move_line_to_lane(queue)
    rank, key = entry[0], entry[2].key
    lane = queue.lanes.get((rank, key)) or _open_lane(queue, rank, key, deque())
    lane.live += 1
    if lane.entries and lane.entries[-1][1] > entry[1]:
        insort(lane.entries, entry)
        recall_passed_over(port, key)
    else:
        lane.entries.append(entry)


def insist(port: Port, entry: QueueEntry) -> None:
    """K8: put an entry ahead of the lanes of its priority."""
    _move_line_to_lane(port.queue)
    heappush(port.queue.insisting, entry)


def stop_insisting(port: Port, entry: QueueEntry) -> None:
    """Take it out of there again."""
    port.queue.insisting.remove(entry)
    heapify(port.queue.insisting)


def head(port: Port) -> QueueEntry | None:
    """The entry whose turn it is."""
    queue = port.queue
    _move_line_to_lane(queue)
    insisting, first = queue.insisting, _first_of_lanes(port)
    while insisting and not is_live(insisting[0]):
        heappop(insisting)
    if insisting and (first is None or insisting[0][0] <= first[0]):
        return insisting[0]
    return first


def is_over_key_limit(port: Port, run: Run, op: int) -> bool:
    """K2."""
    if port.per_key is None:
        return False
    return port.held_by_key.get(run.key, 0) + run.terms[op].slots > port.per_key


def pop_head(port: Port, entry: QueueEntry, served: bool) -> None:
    """Take out the head, which does not insist. A key that has been served goes to the back."""
    queue = port.queue
    lane = queue.lanes[entry[0], entry[2].key]
    lane.entries.popleft()
    lane.live -= 1
    if not lane.live:
        _close_lane(port, lane)
    elif served:
        _send_to_back(queue, lane)


def note_stale(port: Port, run: Run, op: int) -> None:
    """The op's entry, which does not insist, has just become stale."""
    queue = port.queue
    if not queue.lanes:
        queue.stale += 1
        if 2 * queue.stale > len(queue.line):  # Stale entries keep their runs alive.
            queue.line, queue.stale = deque(filter(is_live, queue.line)), 0
        return
    recall_passed_over(port, run.key)
    lane = queue.lanes[-run.terms[op].priority, run.key]
    lane.live -= 1
    if not lane.live:
        _close_lane(port, lane)
    elif len(lane.entries) > 2 * lane.live:
        lane.entries = deque(filter(is_live, lane.entries))


def note_freed(port: Port, key: Key, priority: int) -> None:
    """K2: the key goes to the back, or a flood would retake each slot that it frees."""
    if (lane := port.queue.lanes.get((-priority, key))) is not None:
        _send_to_back(port.queue, lane)
    recall_passed_over(port, key)


def recall_passed_over(port: Port, key: Key) -> None:
    """K2: the key may be within its limit again.

    Its other lanes stay where they are until the first has gone, as they could not pass it.
    """
    queue = port.queue
    if (turns := queue.passed_over.get(key)) is None:
        return
    if len(turns) > 2 * len(queue.lanes):
        turns[:] = sorted(filter(_is_current, turns))
    while turns:
        if _is_current(turn := heappop(turns)):
            heappush(queue.turns, turn)
            break
    if not turns:
        del queue.passed_over[key]


def entries(port: Port) -> list[QueueEntry]:
    """The live entries, by priority and joining."""
    queue = port.queue
    found = list(queue.line) + queue.insisting
    for lane in list(queue.lanes.values()):
        found += list(lane.entries)
    return sorted(filter(is_live, found), key=_order)


def firsts(port: Port) -> list[QueueEntry]:
    """The oldest live entry of each lane. This changes nothing, so any thread may ask."""
    queue = port.queue
    found = list(filter(is_live, queue.insisting[:]))
    for line in [queue.line] + [lane.entries for lane in list(queue.lanes.values())]:
        with suppress(IndexError):  # By position, as the port's own thread may be changing it.
            position = 0
            while not is_live(entry := line[position]):
                position += 1
            found.append(entry)
    return found


def _order(entry: QueueEntry) -> tuple[int, int]:
    return entry[0], entry[1]


def _is_current(turn: tuple[int, int, Lane]) -> bool:
    return turn[2].live > 0 and turn[2].turn == turn[1]


def _first_of_lanes(port: Port) -> QueueEntry | None:
    queue = port.queue
    while queue.turns:
        _, turn, lane = queue.turns[0]
        if lane.live and lane.turn == turn:
            while not is_live(lane.entries[0]):
                lane.entries.popleft()
            first = lane.entries[0]
            # Nor may a key's own narrow ops of lower priority starve its wide one.
            passed = queue.passed_over.get(lane.key)
            is_behind = passed is not None and passed[0][0] < lane.rank
            if not is_behind and not is_over_key_limit(port, first[2], first[3]):
                return first
            heappush(queue.passed_over.setdefault(lane.key, []), queue.turns[0])
        heappop(queue.turns)
    return None


def _move_line_to_lane(queue: Queue) -> None:
    if queue.line:
        if live := len(queue.line) - queue.stale:
            _open_lane(queue, 0, None, queue.line).live = live
        queue.line, queue.stale = deque(), 0


def _open_lane(queue: Queue, rank: int, key: Key, waiting: deque[QueueEntry]) -> Lane:
    lane = queue.lanes[rank, key] = Lane(rank, key, waiting)
    _send_to_back(queue, lane)
    return lane


def _send_to_back(queue: Queue, lane: Lane) -> None:
    queue.last_turn = lane.turn = queue.last_turn + 1
    heappush(queue.turns, (lane.rank, lane.turn, lane))


def _close_lane(port: Port, lane: Lane) -> None:
    """Nothing is kept for a key that has no ops."""
    queue = port.queue
    del queue.lanes[lane.rank, lane.key]
    recall_passed_over(port, lane.key)
    lane.entries.clear()
    if len(queue.turns) > 2 * len(queue.lanes):
        queue.turns = list(filter(_is_current, queue.turns))
        heapify(queue.turns)
