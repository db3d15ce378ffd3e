"""Asks a Redis server for one port's slots, and keeps this process's lease on them.

A thread does the talking, so the lease is renewed while the loop is blocked, and any loop will do.
"""

import logging
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.util import Finalize
from threading import Condition, Thread
from time import monotonic, sleep
from typing import cast
from weakref import WeakSet

import anyio

from issue_runtime.dispatch.leases import Grant, LeaseRequest, Lessor
from issue_runtime.drivers.loops import call_from_any_thread, running_loop
from issue_runtime.redis.account import RENEWALS_PER_LEASE, Account, Claim
from issue_runtime.redis.server import Call, Refused, Reply, Server, SharedLimitsError
from issue_spec.limits import NS_PER_SECOND, RateLimit, Spend
from issue_spec.machine.records import Obstacle

_RETRY = 0.1
_WAIT_AT_EXIT = 1.0

_log = logging.getLogger("issue_runtime")


class RedisGrant(Grant):
    """One op's slots and charge. Neither method blocks."""

    def __init__(self, lessor: "RedisLessor", claim: Claim) -> None:
        self._lessor, self._claim = lessor, claim

    def release(self) -> None:
        with self._lessor.changing() as account:
            account.release(self._claim)

    def correct(self, spend: Spend) -> None:
        with self._lessor.changing() as account:
            account.correct(self._claim, spend)


class RedisLessor(Lessor):
    def __init__(self, server: Server, seconds: float) -> None:
        self._server, self._seconds = server, seconds
        self._ever_answered = False
        self.reset()
        _lessors.add(self)

    def reset(self) -> None:
        """Also after a fork: what was held is the parent's."""
        self._changed = Condition()
        self._account = Account(self._seconds)
        self._tell: Callable[[], object] = lambda: None
        self._failing_since: float | None = None
        self._calling = self._talking = self._listening = False
        self._obstacle: Obstacle = "server"

    async def acquire(self, request: LeaseRequest) -> RedisGrant:
        answered = anyio.Event()
        with self.changing() as account:
            claim = account.ask(request, monotonic())
            self._tell = partial(call_from_any_thread, running_loop(), answered.set)
            self._obstacle = "server"
        try:
            await answered.wait()
        except BaseException:
            with self.changing() as account:
                account.withdraw(claim, monotonic())
            raise
        if claim.refusal:
            raise SharedLimitsError(claim.refusal)
        return RedisGrant(self, claim)

    def hold(self, duration_ns: int) -> None:
        with self.changing() as account:
            account.hold(monotonic() + duration_ns / NS_PER_SECOND)

    def waiting_for(self) -> Obstacle:
        return self._obstacle

    def headroom(self) -> Mapping[RateLimit, float]:
        return self._account.headroom(monotonic())

    @contextmanager
    def changing(self) -> Iterator[Account]:
        """The account, to make a change that the server will then be told of."""
        with self._changed:
            if not self._talking:
                Thread(target=self._talk, name="issue-redis", daemon=True).start()
                self._talking = True
            yield self._account
            self._changed.notify_all()

    # In the threads

    def _talk(self) -> None:
        # Unlike `atexit`, this runs in the children of `multiprocessing` too.
        at_exit = Finalize(None, self._flush, exitpriority=0)
        while next_call := self._next_call():
            try:
                self._answered(*next_call, self._server.exchange(next_call[0]))
            except SharedLimitsError as error:
                self._failed(error)
        at_exit.cancel()

    def _next_call(self) -> tuple[Call, float] | None:
        """Wait until one is due. None ends the thread, when there is nothing left to look after."""
        with self._changed:
            account = self._account
            while not account.has_news and (wait := account.next_call_at() - monotonic()) > 0:
                if not self._changed.wait(min(wait, self._seconds)):
                    break
            now = monotonic()
            if not account.has_news and account.is_empty(now):
                account.reply, self._talking = None, False
                return None
            self._calling = True
            return account.call(now), now

    def _answered(self, call: Call, sent_at: float, reply: Reply) -> None:
        with self._changed:
            was_failing = self._failing_since is not None
            self._ever_answered, self._failing_since, self._calling = True, None, False
            if self._account.take_reply(call, reply, sent_at, monotonic()):
                self._tell()
            elif self._account.asking and reply.answer not in ("granted", "idle"):
                self._obstacle = cast(Obstacle, reply.answer)
                if not self._listening:
                    with suppress(RuntimeError):  # With no thread to spare, renewals ask again.
                        Thread(target=self._listen, name="issue-redis", daemon=True).start()
                        self._listening = True
            self._changed.notify_all()
        if was_failing:
            _log.warning("the Redis server answers again")

    def _failed(self, error: SharedLimitsError) -> None:
        """A server that has answered before is waited for. Else the URL is probably wrong."""
        if self._failing_since is None:
            _log.warning("%s", error)
        with self._changed:
            account, now = self._account, monotonic()
            self._failing_since, self._calling = self._failing_since or now, False
            unheard_of = not self._ever_answered and now - self._failing_since >= self._seconds
            hopeless = unheard_of or isinstance(error, Refused)
            if (claim := account.asking) and hopeless:
                claim.refusal = str(error)
                account.withdraw(claim, now)
                self._tell()
            self._obstacle = "server"
            account.has_news = not account.is_empty(now)
            self._changed.notify_all()
            if hopeless:  # The ops behind that one need not wait for their own refusals.
                self._changed.wait_for(lambda: account.asking, _RETRY)
                return
        sleep(min(_RETRY, self._seconds / RENEWALS_PER_LEASE))

    def _listen(self) -> None:
        account = self._account
        while True:
            try:
                woken = self._server.is_woken(account.process, self._seconds / RENEWALS_PER_LEASE)
                failed = False
            except SharedLimitsError:
                woken = failed = True  # The next call will find out why.
                sleep(_RETRY)
            with self._changed:
                if woken and account.asking:
                    account.has_news = True
                    self._changed.notify_all()
                if failed or not (woken or account.asking):
                    self._listening = False
                    return

    def _flush(self) -> None:
        """Let the last release reach the server, so that others need not wait for the lease."""
        with self._changed:
            self._changed.wait_for(
                lambda: self._failing_since or not (self._calling or self._account.has_news),
                _WAIT_AT_EXIT,
            )


def _reset_all() -> None:
    for lessor in _lessors:
        lessor.reset()


_lessors: WeakSet[RedisLessor] = WeakSet()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_reset_all)
