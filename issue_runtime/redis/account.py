"""What one process holds and wants of one shared port, and what it has yet to tell the server.

There is no I/O, clock or lock here. `now` is this machine's monotonic time, in seconds.
"""

import os
from collections import OrderedDict
from dataclasses import dataclass
from itertools import islice
from math import ceil, inf

from issue_runtime.dispatch.leases import LeaseRequest
from issue_runtime.redis.server import (
    MILLION,
    Call,
    Charge,
    Rate,
    Reply,
    Request,
    amounts_of,
    cost_of_issue,
    rate_of,
)
from issue_spec.limits import RateLimit, Spend

RENEWALS_PER_LEASE = 5
_CHARGES_PER_CALL = 1000


@dataclass(eq=False, slots=True)
class Claim:
    """One op's request, and in time its charge or why it was refused."""

    request: Request
    charge: Charge | None = None
    refusal: str | None = None


class Account:
    def __init__(self, lease: float) -> None:
        self.process = os.urandom(8).hex()
        self.asking: Claim | None = None
        self.reply: Reply | None = None
        self._lease = lease
        self._serial = 0
        self._limits: tuple[RateLimit, ...] = ()
        self._rates: list[Rate] = []
        self._held: set[Claim] = set()
        self._slots = 0
        # Kept while a rate counts them, to tell a server that has lost its data.
        self._charges: OrderedDict[str, Charge] = OrderedDict()
        self._unsent: dict[str, Charge] = {}
        self._new_hold_until = 0.0
        # A process keeps its place when one op leaves the head of its queue and the next asks.
        self._since: int | None = None
        self._withdrawn_at = 0.0
        self._replied_at = 0.0
        self.has_news = False
        self._headroom: dict[RateLimit, float] = {}

    # What the port does

    def ask(self, request: LeaseRequest, now: float) -> Claim:
        if now - self._withdrawn_at > self._lease / RENEWALS_PER_LEASE:
            self._since = None
        self._serial += 1
        self._limits = request.rates
        self._rates = [rate_of(rate, request.is_low_priority) for rate in request.rates]
        self.asking = Claim(
            Request(
                id=f"{self.process} {self._serial}",
                slots=request.slots,
                amounts=cost_of_issue(request.spend),
                low=request.is_low_priority,
                size=request.port_slots,
                since=None,
            )
        )
        self.has_news = True
        return self.asking

    def withdraw(self, claim: Claim, now: float) -> None:
        """The op will not issue. If it was granted meanwhile, that is given back, and refunded."""
        if claim is self.asking:
            self.asking, self._withdrawn_at, self.has_news = None, now, True
        elif claim.charge is not None:
            self._recharge(claim.charge, {})
            self.release(claim)

    def release(self, claim: Claim) -> None:
        if claim in self._held:
            self._held.remove(claim)
            self._slots -= claim.request["slots"]
            self.has_news = True

    def correct(self, claim: Claim, spend: Spend) -> None:
        if claim.charge is not None:
            self._recharge(claim.charge, claim.charge["amounts"] | amounts_of(spend))

    def _recharge(self, charge: Charge, amounts: dict[str, int]) -> None:
        charge["amounts"] = amounts
        if charge["id"] in self._charges:
            self._unsent[charge["id"]] = charge
            self.has_news = True

    def hold(self, until: float) -> None:
        self._new_hold_until = max(self._new_hold_until, until)
        self.has_news = True

    # What the server is told, and says

    def next_call_at(self) -> float:
        """When to call with no news: to renew the lease, or because the request is due."""
        if self.reply is None:
            return inf
        wait = self._lease / RENEWALS_PER_LEASE
        if self.asking:
            wait = min(wait, (self.reply.due - self.reply.now) / MILLION)
        return self._replied_at + wait

    def headroom(self, now: float) -> dict[RateLimit, float]:
        """What each rate had left at the last reply, unless that is no longer recent."""
        return self._headroom if now - self._replied_at < self._lease else {}

    def is_empty(self, now: float) -> bool:
        """Whether the server could lose all its data, and this process would have none to add."""
        if self.asking or self._held or now < self._new_hold_until:
            return False
        if self.reply is None:
            return True
        server_now = self.reply.now + round((now - self._replied_at) * MILLION)
        self._forget_charges(server_now)
        return not self._charges and self.reply.held_until <= server_now

    def call(self, now: float) -> Call:
        charges = [each.copy() for each in islice(self._unsent.values(), _CHARGES_PER_CALL)]
        self._serial += 1
        self.has_news = len(self._unsent) > len(charges)
        request = self.asking.request.copy() if self.asking else None
        if request:
            request["since"] = self._since
        return Call(
            process=self.process,
            serial=self._serial,
            lease=ceil(self._lease * MILLION),
            epoch=self.reply.epoch if self.reply else None,
            slots=self._slots,
            hold=max(ceil((self._new_hold_until - now) * MILLION), 0),
            held_until=self.reply.held_until if self.reply else 0,
            rates=self._rates,
            charges=charges,
            request=request,
        )

    def take_reply(self, call: Call, reply: Reply, sent_at: float, now: float) -> Claim | None:
        """Returns the claim that is granted, if any."""
        self.reply, self._replied_at = reply, now
        if call["rates"] is self._rates:
            spent = zip(self._limits, reply.totals, strict=True)
            self._headroom = {rate: max(rate.limit - total / MILLION, 0) for rate, total in spent}
        if call["hold"] >= ceil((self._new_hold_until - sent_at) * MILLION):
            self._new_hold_until = 0.0
        for charge in call["charges"]:
            if self._unsent.get(charge["id"]) == charge:
                del self._unsent[charge["id"]]
        self._forget_charges(reply.now)
        if call["epoch"] != reply.epoch and self._charges:
            self._unsent |= self._charges
            self.has_news = True
        request = call["request"]
        if request is None:
            return None
        if reply.answer != "granted":
            self._since = self._since or reply.now
            return None
        return self._grant(request, reply.now)

    def _grant(self, request: Request, at: int) -> Claim | None:
        self._since = None
        charge = Charge(id=request["id"], at=at, amounts=request["amounts"])
        self._charges[charge["id"]] = charge
        claim = self.asking
        if claim is None or claim.request["id"] != request["id"]:  # It was withdrawn on the way.
            self._recharge(charge, {})
            return None
        self.asking, claim.charge = None, charge
        self._held.add(claim)
        self._slots += request["slots"]
        return claim

    def _forget_charges(self, server_now: int) -> None:
        longest = max((rate["per"] for rate in self._rates), default=0)
        while self._charges and next(iter(self._charges.values()))["at"] + longest <= server_now:
            self._charges.popitem(last=False)
