"""What one process holds and wants of one shared port, and what it has yet to tell the server."""

from collections import Counter, OrderedDict
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from itertools import count
from math import ceil, inf
from time import monotonic
from typing import cast

import anyio
from msgspec.structs import replace

from issue_runtime.dispatch.leases import Grant, LeaseRequest, Lessor
from issue_runtime.drivers.loops import call_from_any_thread, running_loop
from issue_runtime.errors import log
from issue_runtime.redis import server
from issue_runtime.redis.server import MILLION, Amounts, Call, Change, Charge, Reply, Request
from issue_spec.limits import NS_PER_SECOND, RateLimit, Spend
from issue_spec.machine.records import Obstacle

RENEWALS_PER_LEASE = 5
RETRY = 0.1
_CHARGES_PER_CALL = 1000
_TIME_TO_ASK = 0.1  # For a key whose turn has come. Its ops may have gone meanwhile.

Keys = frozenset[str | None]

_serials = count(1)


class Claim(Grant):
    """One op's request, and in time its charge or why it was refused."""

    def __init__(self, account: "Account", wanted: LeaseRequest) -> None:
        self._account, self.key = account, wanted.key
        self.charge: Charge | None = None
        self.refusal: str | None = None
        self.answered = anyio.Event()
        self.wake = partial(call_from_any_thread, running_loop(), self.answered.set)
        self.request = Request(
            id=f"{account.process} {next(_serials)}",
            slots=wanted.slots,
            amounts={server.unit_name(None): MILLION, **server.amounts_of(wanted.spend)},
            low=wanted.is_low_priority,
            size=wanted.port_slots,
            key=None if wanted.per_key is None else _digest(wanted.key),
            per_key=wanted.per_key,
        )

    def release(self) -> None:
        with self._account.changing():
            self._account.release(self)

    def correct(self, spend: Spend) -> None:
        with self._account.changing():
            assert self.charge is not None
            self._account.recharge(self, self.charge.amounts | server.amounts_of(spend))


def _digest(key: str | None) -> str:
    """What stands for a run's key on the server, since keys may be long or secret."""
    return "none" if key is None else sha256(key.encode(errors="surrogatepass")).hexdigest()[:24]


@dataclass(slots=True)
class _WaitingKey:
    """A key that the server found full. Once there is room, its place is kept until `ask_by`."""

    key: str | None
    request: server.KeyRequest
    ask_by: float = inf


class Account(Lessor):
    """`call_at` is when the server is to be called next. It is 0 when there is news.

    `changing` takes the link's lock, and then has the server told. The link holds that lock too.
    """

    def __init__(
        self,
        name: str,
        lease: float,
        changing: Callable[["Account"], AbstractContextManager[None]],
        set_full_keys: Callable[[Keys], None],
    ) -> None:
        self.name, self._lease, self._set_full_keys = name, lease, set_full_keys
        self.changing = partial(changing, self)
        self._full_keys: Keys = frozenset()

    def open(self, link: str) -> None:
        """Begin with nothing, also after a fork: what was held is the parent's."""
        self.process = f"{link}:{next(_serials)}"
        self.call_at = 0.0
        self.failing_since: float | None = None
        self._asking: Claim | None = None
        self._obstacle: Obstacle = "server"
        self._sent: Claim | None = None  # The claim in the call that is under way.
        self._reply: Reply | None = None
        self._replied_at = 0.0
        self._limits: tuple[RateLimit, ...] = ()
        self._rates: list[server.Rate] = []
        self._headroom: dict[RateLimit, float] = {}
        self._held: set[Claim] = set()
        self._slots = Counter[str | None]()  # By the digest of their key.
        self._held_at_reply = False
        self._waiting_keys: dict[str, _WaitingKey] = {}
        # Kept while a rate counts them, to tell a server that has lost its data.
        self._charges: OrderedDict[str, Charge] = OrderedDict()
        self._unsent: set[str] = set()
        self._changes: list[Change] = []
        self._hold_until = 0.0
        # A process keeps its place when one op leaves the head of its queue and the next asks.
        self._since: int | None = None
        self._withdrawn_at = 0.0
        self.publish_full_keys()

    # What the port does

    async def acquire(self, request: LeaseRequest) -> Claim:
        claim = Claim(self, request)
        with self.changing():
            if monotonic() - self._withdrawn_at > self._lease / RENEWALS_PER_LEASE:
                self._since = None
            self._asking, self._obstacle = claim, "server"
            self._set_rates(request.rates)
        try:
            await claim.answered.wait()
        except BaseException:
            with self.changing():
                self._withdraw(claim)
            raise
        if claim.refusal:
            raise server.SharedLimitsError(claim.refusal)
        return claim

    def hold(self, duration_ns: int) -> None:
        with self.changing():
            self._hold_until = max(self._hold_until, monotonic() + duration_ns / NS_PER_SECOND)

    def set_headroom(self, amount: float, unit: str | None, rates: tuple[RateLimit, ...]) -> None:
        with self.changing():
            self._set_rates((*(rate for rate in self._limits if rate.unit != unit), *rates))
            self._changes.append(Change(server.unit_name(unit), left=round(amount * MILLION)))

    def waiting_for(self) -> Obstacle:
        return self._obstacle

    def headroom(self) -> dict[RateLimit, float]:
        return self._headroom if monotonic() - self._replied_at < self._lease else {}

    def release(self, claim: Claim) -> None:
        if claim in self._held:
            self._held.remove(claim)
            self._slots[claim.request.key] -= claim.request.slots

    def recharge(self, claim: Claim, amounts: Amounts) -> None:
        assert claim.charge is not None
        before, claim.charge = claim.charge.amounts, replace(claim.charge, amounts=amounts)
        for unit in before | amounts:
            if more := amounts.get(unit, 0) - before.get(unit, 0):
                self._changes.append(Change(unit, more))
        if claim.charge.id in self._charges:
            self._charges[claim.charge.id] = claim.charge
            self._unsent.add(claim.charge.id)

    def _set_rates(self, limits: tuple[RateLimit, ...]) -> None:
        is_low = self._asking is not None and self._asking.request.low
        self._limits, self._rates = limits, server.rates_of(limits, is_low)

    def _withdraw(self, claim: Claim) -> None:
        """The op will not issue. If it was granted meanwhile, that is given back, and refunded."""
        self.call_at = 0
        if claim is self._asking:
            self._asking, self._withdrawn_at = None, monotonic()
        elif claim.charge is not None:
            self.recharge(claim, {})
            self.release(claim)

    # What the link does

    @property
    def is_waiting(self) -> bool:
        return self._asking is not None or bool(self._waiting_keys)

    def publish_full_keys(self) -> None:
        """Tell the port which keys to pass over. This takes its lock, so must not hold ours."""
        full = frozenset(each.key for each in self._waiting_keys.values() if each.ask_by == inf)
        if full != self._full_keys:
            self._full_keys = full
            self._set_full_keys(full)

    def close_if_empty(self, now: float) -> bool:
        """It is empty if the server could lose all its data, and this would have none to add."""
        has_slots = self._held or self._held_at_reply
        if self.is_waiting or has_slots or self._changes or now < self._hold_until:
            return False
        if self._reply is not None:
            server_now = self._reply.now + round((now - self._replied_at) * MILLION)
            self._forget_charges(server_now)
            if self._charges or self._reply.held_until > server_now:
                return False
        self._reply = None
        return True

    def call(self, now: float) -> Call:
        """All that the server is to be told. `take_reply` or `take_failure` follows."""
        unsent = [self._unsent.pop() for _ in range(min(len(self._unsent), _CHARGES_PER_CALL))]
        changes, self._changes = self._changes, []
        self.call_at = 0 if self._unsent else inf
        self._sent, last = self._asking, self._reply
        request = replace(self._asking.request, since=self._since) if self._asking else None
        self._slots = +self._slots  # Without the keys that hold none.
        self._waiting_keys = {
            digest: each
            for digest, each in self._waiting_keys.items()
            if now < each.ask_by or (request and request.key == digest)
        }
        return Call(
            process=self.process,
            serial=next(_serials),
            lease=ceil(self._lease * MILLION),
            slots=self._slots.total(),
            slots_by_key={digest: slots for digest, slots in self._slots.items() if digest},
            waiting_keys={digest: each.request for digest, each in self._waiting_keys.items()},
            hold=max(ceil((self._hold_until - now) * MILLION), 0),
            rates=self._rates,
            charges=[self._charges[id] for id in unsent if id in self._charges],
            changes=changes,
            heard=last.now if last else 0,
            held_until=last.held_until if last else 0,
            epoch=last.epoch if last else None,
            request=request,
        )

    def take_failure(self, call: Call, error: Exception, has_ever_answered: bool) -> None:
        """A server that has answered before is waited for. Else the URL is probably wrong."""
        now = monotonic()
        self.failing_since, self._obstacle = self.failing_since or now, "server"
        is_unheard_of = not has_ever_answered and now - self.failing_since >= self._lease
        if (claim := self._asking) and (is_unheard_of or isinstance(error, server.Refused)):
            claim.refusal = str(error)
            self._withdraw(claim)
            claim.wake()
        # The server may or may not have acted, so all but refunds is sent again.
        self._changes[:0] = [change for change in call.changes if change.more >= 0]
        self._unsent.update(charge.id for charge in call.charges)
        self._waiting_keys = {}  # Their ops ask again, and so wait for the server or are refused.
        self.call_at = now + min(RETRY, self._lease / RENEWALS_PER_LEASE)

    def take_reply(self, call: Call, reply: Reply) -> None:
        silence = (reply.now - call.heard) / MILLION
        if self._held_at_reply and silence > self._lease:
            log.warning(
                "shared port %r was silent for %.1f s, and its lease of %g s lapsed, so others may "
                "have used its slots; it has taken back those that it still uses",
                *(self.name, silence, self._lease),
            )
        self._reply, self._replied_at, self.failing_since = reply, monotonic(), None
        self._held_at_reply = call.slots > 0 or reply.answer == "granted"
        if call.rates is self._rates:
            self._headroom = {
                limit: max(rate.size - total, 0) / MILLION
                for limit, rate, total in zip(self._limits, call.rates, reply.totals, strict=True)
            }
        self._forget_charges(reply.now)
        if call.epoch != reply.epoch and self._charges:
            self._unsent.update(self._charges)
            self.call_at = 0
        if self._sent and reply.answer == "granted":
            self._take_grant(self._sent, reply.now)
        elif self._sent:
            self._take_wait(self._sent, reply)
        self._plan_next_call(reply, self._replied_at)

    def _take_grant(self, claim: Claim, at: int) -> None:
        request, self._since = claim.request, None
        self._waiting_keys.pop(request.key or "", None)
        claim.charge = self._charges[request.id] = Charge(request.id, at, request.amounts)
        self._held.add(claim)
        self._slots[request.key] += request.slots
        if claim is self._asking:
            self._asking = None
            claim.wake()
        else:  # It was withdrawn on the way.
            self._withdraw(claim)

    def _take_wait(self, claim: Claim, reply: Reply) -> None:
        self._obstacle, self._since = cast(Obstacle, reply.answer), self._since or reply.now
        digest, per_key = claim.request.key, claim.request.per_key
        if reply.answer == "key" and claim is self._asking and digest and per_key:
            earlier = self._waiting_keys.get(digest)
            since = earlier.request.since if earlier else reply.now
            request = server.KeyRequest(claim.request.slots, per_key, since)
            self._waiting_keys[digest] = _WaitingKey(claim.key, request)

    def _plan_next_call(self, reply: Reply, now: float) -> None:
        """It comes with the next renewal, the request's time, or the end of a key's turn."""
        times = [self.call_at, now + self._lease / RENEWALS_PER_LEASE]
        if self._asking:
            times.append(now + (reply.due - reply.now) / MILLION)
        for digest, each in self._waiting_keys.items():
            has_room = digest in reply.keys_with_room
            each.ask_by = min(each.ask_by, now + _TIME_TO_ASK) if has_room else inf
            if now < each.ask_by:
                times.append(each.ask_by)
        self.call_at = min(times)

    def _forget_charges(self, server_now: int) -> None:
        longest = max((rate.per for rate in self._rates), default=0)
        while self._charges and next(iter(self._charges.values())).at + longest <= server_now:
            self._charges.popitem(last=False)
