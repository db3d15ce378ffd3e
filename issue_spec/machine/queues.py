"""The order in which a port serves: by priority, least service, then joining (L3, K1, K2, K8)."""

from bisect import insort
from collections import deque
from heapq import heappop, heappush, heapreplace
from typing import Any, Generic, TypeVar

from issue_spec.machine.meter import Charge

Key = str | None


class Waiter:
    """What a queue knows of an op. Its `rank` is minus its priority. Tickets rise with time."""

    rank = 0
    key: Key = None
    slots = 1
    ticket = 0
    is_queued = False
    insists = False  # K8


def order(waiter: Waiter) -> tuple[int, int]:
    """The sort key for priority, and then joining."""
    return waiter.rank, waiter.ticket


class Lane:
    """The waiters of one rank and key, oldest first, and the key's service at that rank (K1).

    One that leaves from the middle stays in `waiters` for a while, so that leaving is quick.
    """

    first: Waiter | None = None
    size = 0  # How many are still queued.
    held = 0  # The slots that the key holds at this rank.
    slot_time = 0
    slot_time_at = 0
    rate_time = 0
    count = 0  # Tells this count of service from the key's earlier ones.
    turn = 0  # When it began to wait or was last served, which breaks ties.
    is_served = False
    version = 0  # Its places in heaps are stale unless they have this number.

    def __init__(self, rank: int = 0, key: Key = None) -> None:
        self.rank = rank
        self.key = key
        self.waiters: deque[Waiter] = deque()

    def add(self, waiter: Waiter) -> None:
        """One that has moved here from another port may be older than the last."""
        self.size += 1
        if self.first is None or self.waiters[-1].ticket < waiter.ticket:
            self.waiters.append(waiter)
        else:
            insort(self.waiters, waiter, key=order)
        if self.first is None or waiter.ticket < self.first.ticket:
            self.first = waiter

    def remove(self, waiter: Waiter) -> None:
        """Take out the first, or any that is no longer queued."""
        self.size -= 1
        if self.first is waiter:
            self.waiters.popleft()
        if len(self.waiters) > 2 * self.size:  # Those that have left keep their runs alive.
            self.waiters = deque([other for other in self.waiters if other.is_queued])
        self.first = None
        while self.size and self.first is None:
            if (oldest := self.waiters[0]).is_queued:
                self.first = oldest
            else:
                self.waiters.popleft()

    def raise_to(self, least: int) -> None:
        """Have both counts be at least this."""
        self.slot_time, self.rate_time = max(self.slot_time, least), max(self.rate_time, least)


# A lane in a heap, by its rank, service, turn and version when it was put there.
Place = tuple[int, int, int, int, Lane]


class Tier:
    """The lanes of one priority, K1's level, and a heap of the lanes that have been served."""

    def __init__(self) -> None:
        self.lanes: dict[Key, Lane] = {}
        self.level = 0
        self.served: list[Place] = []


W = TypeVar("W", bound=Waiter)


class Queue(Generic[W]):
    """A port's waiters, and the slots that each key holds there.

    While all have one rank and key they stand in `line`, and no service is counted. Otherwise they
    are in the lanes of `tiers`. Those that are `insisting` (K8) stand apart.
    """

    lane_count = 0
    last_number = 0
    held_plainly = 0  # The slots of ops with neither priority nor key, which are not in `held`.
    clock = 0  # Slot time goes by this, which stands still while the port has no size.
    clock_at = 0

    def __init__(self, has_size: bool, per_key: int | None) -> None:
        self.line = Lane()
        self.tiers: dict[int, Tier] = {}
        self.insisting: list[W] = []
        # Each lane is in this heap or, while its key is at its limit (K2), in that key's heap.
        self.places: list[Place] = []
        self.passed_over: dict[Key, list[Place]] = {}
        self.per_key = per_key
        self.full_keys: frozenset[Key] = frozenset()  # K9: as the server has found them.
        self.held_by_key: dict[Key, int] = {}
        self.held: dict[tuple[int, Key], int] = {}  # By rank and key.
        self.has_size = has_size

    def add(self, waiter: W, now: int) -> None:
        """It joins, or has moved here."""
        line, rank, key = self.line, waiter.rank, waiter.key
        fits_line = not line.size or (line.rank == rank and line.key == key)
        if fits_line and not self.tiers and not waiter.insists:
            line.rank, line.key = rank, key
            line.add(waiter)
            return
        self.advance_clock(now)
        if waiter.insists:
            insort(self.insisting, waiter, key=order)
            return
        if line.size:
            self.line = Lane()
            self._open(line)
        (self._lane(waiter) or self._open(Lane(rank, key))).add(waiter)
        self._recall(key)

    def remove(self, waiter: W, now: int) -> None:
        """The head moves to another port, or any waiter is no longer queued."""
        self.advance_clock(now)
        if waiter.insists:
            self.insisting.remove(waiter)
        elif (lane := self._lane(waiter)) is None:
            self.line.remove(waiter)
        else:
            lane.remove(waiter)
            if not lane.size:
                self._close(lane)
            self._recall(waiter.key)

    def head(self) -> W | None:
        """The waiter whose turn it is."""
        first = self._first_of_lanes() if self.tiers else self.line.first
        if first is not None and self.is_over_key_limit(first):
            first = None
        if self.insisting and (first is None or self.insisting[0].rank <= first.rank):
            return self.insisting[0]
        return first  # type: ignore[return-value]  # Lanes hold only what `add` was given.

    def is_empty(self) -> bool:
        """Whether it has no waiters, other than those that insist."""
        return not self.tiers and not self.line.size

    def waiters(self, only_firsts: bool = False) -> list[W]:
        """All, or those that head a lane or insist, by priority and joining. Any thread may ask."""
        lanes = [lane for tier in list(self.tiers.values()) for lane in list(tier.lanes.values())]
        found: list[Any] = self.insisting[:]
        for lane in [self.line, *lanes]:
            found += [lane.first] if only_firsts else lane.waiters
        return sorted([waiter for waiter in found if waiter and waiter.is_queued], key=order)

    # Keys at their limit (K2, K9)

    def is_over_key_limit(self, waiter: Waiter) -> bool:
        """Whether its key may not have so many more slots now."""
        if self.per_key is None:
            return False
        held = self.held_by_key.get(waiter.key, 0)
        return held + waiter.slots > self.per_key or waiter.key in self.full_keys

    def set_full_keys(self, keys: frozenset[Key]) -> None:
        """The server finds just these keys at their limit."""
        freed, self.full_keys = self.full_keys - keys, keys
        for key in freed:
            self._recall(key)

    def _first_of_lanes(self) -> Waiter | None:
        while (lane := self._least(self.places)) is not None and lane.first is not None:
            # A key's narrow ops of lower priority may not starve its wide one.
            passed = self.passed_over.get(lane.key)
            is_behind = passed is not None and passed[0][0] < lane.rank
            if not is_behind and not self.is_over_key_limit(lane.first):
                return lane.first
            heappush(self.passed_over.setdefault(lane.key, []), heappop(self.places))
        return None

    def _recall(self, key: Key) -> None:
        """The key's best lane may be within its limit again. Its others could not pass that one."""
        if (passed := self.passed_over.get(key)) is not None:
            self._compact(passed)
            if self._least(passed) is not None:
                heappush(self.places, heappop(passed))
            if not passed:
                del self.passed_over[key]

    # Service (K1)

    def advance_clock(self, now: int) -> None:
        """Count slot time up to now."""
        if self.has_size:
            self.clock += now - self.clock_at
        self.clock_at = now

    def note_served(self, waiter: Waiter) -> None:
        """The head has left to issue. Its key goes behind its equals, and sets the level."""
        if (tier := self.tiers.get(waiter.rank)) is None:
            return
        if (lane := tier.lanes.get(waiter.key)) is not None:
            lane.turn = self._next_number()
            if not lane.is_served:
                lane.is_served = True
                heappush(tier.served, self._place(lane))
        else:  # Keys that each come with one op would otherwise keep the level low for ever.
            lane = self._least(tier.served)
        if lane is not None:
            tier.level = self._service(lane)

    def note_held(self, holder: Waiter, more: int, now: int) -> None:
        """An op has taken slots or, if `more` is negative, freed them."""
        if holder.rank or holder.key is not None:
            _add(self.held, (holder.rank, holder.key), more)
        else:
            self.held_plainly += more
        if self.per_key is not None:
            _add(self.held_by_key, holder.key, more)
            self._recall(holder.key)
        if not self.tiers:
            return
        self.advance_clock(now)
        if (lane := self._lane(holder)) is not None:
            lane.slot_time, lane.slot_time_at = self._slot_time(lane), self.clock
            lane.held += more

    def raise_to_level(self, holder: Waiter) -> None:
        """K2: a key at its limit has gained slot time as fast as any other, but not rate time."""
        if (lane := self._lane(holder)) is not None:
            lane.raise_to(self.tiers[lane.rank].level)

    def note_charged(self, holder: Waiter, charge: Charge, rate_time: int, most_lead: int) -> None:
        """An op has just taken slots at a port with rates."""
        if (lane := self._lane(holder)) is not None:
            # Or a key that had long used one limit could then use the other for free.
            lane.raise_to(self._service(lane) - most_lead)
            charge.count, charge.rate_time = lane.count, rate_time
            lane.rate_time += rate_time

    def note_corrected(self, holder: Waiter, charge: Charge, rate_time: int) -> None:
        """The charge has another rate time now."""
        if (lane := self._lane(holder)) is not None and lane.count == charge.count:
            lane.rate_time += rate_time - charge.rate_time
            charge.rate_time = rate_time
            self._place_anew(lane)

    def _service(self, lane: Lane) -> int:
        return max(self._slot_time(lane), lane.rate_time)

    def _slot_time(self, lane: Lane) -> int:
        return lane.slot_time + lane.held * (self.clock - lane.slot_time_at)

    def _begin_count(self, lane: Lane, level: int) -> None:
        lane.slot_time = lane.rate_time = level
        lane.slot_time_at, lane.count = self.clock, self._next_number()
        self._place_anew(lane)

    # Lanes and their heaps

    def _lane(self, waiter: Waiter) -> Lane | None:
        tier = self.tiers.get(waiter.rank) if self.tiers else None
        return None if tier is None else tier.lanes.get(waiter.key)

    def _open(self, lane: Lane) -> Lane:
        tier = self.tiers.get(lane.rank)
        if tier is None:
            tier = self.tiers[lane.rank] = Tier()
        elif len(tier.lanes) == 1:
            [only] = tier.lanes.values()
            tier.level, only.is_served = 0, True
            self._begin_count(only, 0)
        is_plain = not lane.rank and lane.key is None
        lane.held = self.held_plainly if is_plain else self.held.get((lane.rank, lane.key), 0)
        lane.turn = self._next_number()
        tier.lanes[lane.key] = lane
        self.lane_count += 1
        self._begin_count(lane, tier.level)
        return lane

    def _close(self, lane: Lane) -> None:
        """Nothing is kept for a key that has no ops."""
        tier = self.tiers[lane.rank]
        del tier.lanes[lane.key]
        if not tier.lanes:
            del self.tiers[lane.rank]
        self.lane_count -= 1
        lane.version = 0
        self._compact(self.places)

    def _least(self, heap: list[Place]) -> Lane | None:
        """Service mostly grows, so a heap has lower bounds of it, and only its top is updated."""
        while heap:
            _, service, turn, version, lane = heap[0]
            if version != lane.version:
                heappop(heap)
            elif service != self._service(lane) or turn != lane.turn:
                heapreplace(heap, self._place(lane))
            else:
                return lane
        return None

    def _place(self, lane: Lane) -> Place:
        return lane.rank, self._service(lane), lane.turn, lane.version, lane

    def _place_anew(self, lane: Lane) -> None:
        """Its service may be less than the heaps say."""
        lane.version = self._next_number()
        heaps = [self.places, self.tiers[lane.rank].served] if lane.is_served else [self.places]
        for heap in heaps:
            heappush(heap, self._place(lane))
            self._compact(heap)

    def _compact(self, heap: list[Place]) -> None:
        if len(heap) > 2 * self.lane_count:
            heap[:] = sorted([place for place in heap if place[3] == place[4].version])

    def _next_number(self) -> int:
        self.last_number += 1
        return self.last_number


def _add(counts: dict[Any, int], key: object, more: int) -> None:
    if total := counts.get(key, 0) + more:
        counts[key] = total
    else:
        del counts[key]
