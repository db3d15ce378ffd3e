"""Limits that count across processes, on a Redis server. It needs the extra `redis`.

One thread talks for all the ports, so leases are renewed while a loop is blocked, and any loop will
do. A second listens for word that a request may go. Each uses one connection.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.util import Finalize
from threading import Condition, Thread
from time import monotonic, sleep
from weakref import WeakSet, WeakValueDictionary

from issue_runtime.api import arguments
from issue_runtime.dispatch.leases import Lessor, SharedLimits
from issue_runtime.errors import log
from issue_runtime.redis.account import RENEWALS_PER_LEASE, RETRY, Account, Keys
from issue_runtime.redis.server import Call, Reply, Server, SharedLimitsError

__all__ = ["RedisLimits", "SharedLimitsError"]

SHORTEST_LEASE = 0.1
_WAIT_AT_EXIT = 1.0
_MOST_CALLS_AT_ONCE = 200


class RedisLimits(SharedLimits):
    """For `Port(shared=...)`. Ports of one name on one server share all their limits.

    A process that is silent for `lease` seconds is taken for dead, and its slots return.
    """

    def __init__(self, url: str, *, lease: float = 5.0) -> None:
        if not isinstance(url, str):
            raise TypeError(f"a Redis URL is text, not a {type(url).__name__}")
        seconds = arguments.amount("lease", lease)
        if seconds < SHORTEST_LEASE:
            raise ValueError(f"a lease is {SHORTEST_LEASE} seconds or more, not {lease}")
        self._link = _links.setdefault((url, seconds), _Link(Server(url, seconds / 2), seconds))

    def _lessor(self, name: str, set_full_keys: Callable[[Keys], None]) -> Lessor:
        return self._link.open_account(name, set_full_keys)


class _Link:
    """This process's dealings with one server. `_changed` guards it, and its ports' accounts."""

    def __init__(self, server: Server, lease: float) -> None:
        self._server, self._lease = server, lease
        self._accounts: WeakSet[Account] = WeakSet()
        self._has_ever_answered = False
        self.reset()

    def reset(self) -> None:
        """Also after a fork."""
        self._id = os.urandom(8).hex()
        self._changed = Condition()
        self._busy: dict[str, Account] = {}  # Those that may have something to tell.
        self._is_talking = self._is_listening = self._is_calling = self._is_failing = False
        for account in self._accounts:
            account.open(self._id)

    def open_account(self, name: str, set_full_keys: Callable[[Keys], None]) -> Account:
        account = Account(name, self._lease, self._changing, set_full_keys)
        account.open(self._id)
        self._accounts.add(account)
        return account

    @contextmanager
    def _changing(self, account: Account) -> Iterator[None]:
        with self._changed:
            if not self._is_talking:
                Thread(target=self._talk, name="issue-redis", daemon=True).start()
                self._is_talking = True
            self._busy[account.process], account.call_at = account, 0
            yield
            self._changed.notify_all()

    def _talk(self) -> None:
        # Unlike `atexit`, this runs in the children of `multiprocessing` too.
        at_exit = Finalize(None, self._flush, exitpriority=0)
        while calls := self._next_calls():
            sent_at = monotonic()
            results = self._server.exchange([(account.name, call) for account, call in calls])
            if monotonic() - sent_at > self._lease:  # What was granted has lapsed since.
                results = [SharedLimitsError("the Redis server's reply came too late")] * len(calls)
            with self._changed:
                for (account, call), result in zip(calls, results, strict=True):
                    self._take(account, call, result)
                self._is_calling = False
                self._changed.notify_all()
            for account, _ in calls:
                account.publish_full_keys()
        at_exit.cancel()

    def _next_calls(self) -> list[tuple[Account, Call]]:
        """Wait until some are due. There are none once no account has anything to tell."""
        with self._changed:
            while self._busy:
                now, calls = monotonic(), []
                due = [account for account in self._busy.values() if account.call_at <= now]
                for account in due[:_MOST_CALLS_AT_ONCE]:
                    del self._busy[account.process]  # It leaves, or else goes to the back.
                    if not account.call_at or not account.close_if_empty(now):
                        self._busy[account.process] = account
                        calls.append((account, account.call(now)))
                if calls:
                    self._is_calling = True
                    return calls
                if not due:
                    self._changed.wait(min(each.call_at for each in self._busy.values()) - now)
            self._is_talking = False
            return []

    def _take(self, account: Account, call: Call, result: Reply | SharedLimitsError) -> None:
        if isinstance(result, SharedLimitsError):
            if not self._is_failing:
                log.warning("%s", result)
            self._is_failing = True
            account.take_failure(call, result, self._has_ever_answered)
            return
        self._has_ever_answered = True
        account.take_reply(call, result)
        if self._is_failing and not any(each.failing_since for each in self._busy.values()):
            self._is_failing = False
            log.warning("the Redis server answers again")
        if account.is_waiting and not self._is_listening:
            with suppress(RuntimeError):  # With no thread to spare, renewals ask again.
                Thread(target=self._listen, name="issue-redis", daemon=True).start()
                self._is_listening = True

    def _listen(self) -> None:
        while True:
            try:
                woken = self._server.next_woken(self._id, self._lease / RENEWALS_PER_LEASE)
            except SharedLimitsError:
                woken = None
                sleep(RETRY)  # Meanwhile renewals ask again, and find out why.
            with self._changed:
                if woken is None:
                    if not any(account.is_waiting for account in self._busy.values()):
                        self._is_listening = False
                        return
                elif (account := self._busy.get(woken)) and account.is_waiting:
                    account.call_at = 0
                    self._changed.notify_all()

    def _flush(self) -> None:
        """Let the last release reach the server, so that others need not wait for the lease."""

        def is_told() -> bool:
            has_news = any(not account.call_at for account in self._busy.values())
            return self._is_failing or not (self._is_calling or has_news)

        with self._changed:
            self._changed.wait_for(is_told, _WAIT_AT_EXIT)


def _reset_links() -> None:
    for link in _links.values():
        link.reset()


# By URL and lease, so that connections do not multiply if each port has a `RedisLimits` of its own.
_links: WeakValueDictionary[tuple[str, float], _Link] = WeakValueDictionary()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_links)
