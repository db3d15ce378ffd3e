"""The Redis server's side of shared ports: the call that `limits.lua` takes, and its reply.

Times are the server's, in microseconds. A field at its default is left out, as Lua takes a null
for true.
"""

import re
from collections import Counter
from collections.abc import Sequence
from hashlib import sha1
from importlib.resources import files
from math import ceil
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import msgspec
import redis
from msgspec import Struct
from redis.backoff import NoBackoff
from redis.retry import Retry

from issue_spec import IssueError
from issue_spec.limits import RateLimit, Spend, exact

MILLION = 1_000_000  # Microseconds in a second, and the parts that an amount is counted in.
SCRIPT = files("issue_runtime.redis").joinpath("limits.lua").read_text("utf-8")
_WAKE, _LOADED = "issue:wake:", "issue:loaded"
_DENIED_IN_SCRIPT = re.compile("user executing the script can't|ACL failure in script")

Amounts = dict[str, int]


class SharedLimitsError(IssueError):
    """The Redis server has never answered, or refuses this client."""


class Refused(SharedLimitsError):
    """Trying again will not help."""


class Rate(Struct, omit_defaults=True):
    """`size` is a window's limit or a bucket's burst, and `limit` the request's share of that."""

    per: int
    unit: str
    size: int
    limit: int
    refill: float | None = None  # A bucket's, in each microsecond.
    bucket: str | None = None  # Its name, which outlasts a change of its limit or burst.


class Charge(Struct):
    id: str
    at: int
    amounts: Amounts


class Change(Struct, omit_defaults=True):
    """A correction adds `more` to the unit's buckets, or all its rates have at most this `left`."""

    unit: str
    more: int = 0
    left: int | None = None


class Request(Struct, omit_defaults=True):
    """One op's needs, and its port's `size` and `per_key`."""

    id: str
    slots: int
    amounts: Amounts
    low: bool
    size: int | None = None
    key: str | None = None
    per_key: int | None = None
    since: int | None = None  # When this process began to wait, if it has been told.


class KeyRequest(Struct):
    slots: int
    per_key: int
    since: int


class Call(Struct, omit_defaults=True):
    """All that a process holds and wants. `hold` is a duration."""

    process: str
    serial: int
    lease: int
    slots: int
    slots_by_key: dict[str, int]
    waiting_keys: dict[str, KeyRequest]
    hold: int
    rates: list[Rate]
    charges: list[Charge]
    changes: list[Change]
    heard: int  # This and the next two repeat the last reply.
    held_until: int
    epoch: int | None = None
    request: Request | None = None


class Reply(NamedTuple):
    """`answer` is "granted", "idle", or what the request waits for until `due`.

    A new `epoch` means that the server may have lost its data.
    """

    answer: str
    now: int
    due: int
    epoch: int
    held_until: int
    totals: list[float]
    keys_with_room: set[str]


def unit_name(unit: str | None) -> str:
    """None stands for the issues themselves."""
    return "issues" if unit is None else f"unit {unit.encode(errors='backslashreplace').decode()}"


def amounts_of(spend: Spend) -> Amounts:
    """A spend as the server counts it."""
    return {unit_name(unit): ceil(exact(amount) * MILLION) for unit, amount in spend.items()}


def rates_of(limits: Sequence[RateLimit], low: bool) -> list[Rate]:
    """Rates as they apply to an op, which has a negative priority if `low` (K6)."""
    rates, namesakes = [], Counter[str]()
    for each in limits:
        size = exact(each.limit if each.burst is None else each.burst) * MILLION
        limit = size * (1 - exact(each.reserve)) if low else size
        rate = Rate(-(-each.per_ns // 1000), unit_name(each.unit), ceil(size), ceil(limit))
        if each.burst is not None:
            namesakes[name := f"{rate.per} {rate.unit}"] += 1
            rate.bucket = f"{namesakes[name]} {name}"
            rate.refill = float(each.limit * MILLION * 1000 / each.per_ns)
        rates.append(rate)
    return rates


def _client(url: str, timeout: float) -> redis.Redis:
    """It is not yet connected. No error quotes the URL, as any part may be the password."""
    try:
        parts = urlsplit(url)
        # A password with one of /?# in it would pass for a host, a port or a path.
        if parts.scheme == "unix" or "@" not in parts.path + parts.query + parts.fragment:
            return redis.Redis.from_url(
                url,
                socket_timeout=timeout,
                socket_connect_timeout=timeout,
                retry=Retry(NoBackoff(), 0),
                decode_responses=True,
            )
    except (ValueError, TypeError):
        pass
    raise ValueError(
        "a Redis URL is redis://[[USER]:PASSWORD@]HOST[:PORT][/DB], rediss://... or unix://PATH, "
        "with any of /?#@ in the password percent-encoded"
    )


class Server:
    """Each method blocks."""

    def __init__(self, url: str, timeout: float) -> None:
        self._client = _client(url, timeout)
        self._digest = sha1(SCRIPT.encode(), usedforsecurity=False).hexdigest()
        self._lacks_script = False

    def exchange(self, calls: Sequence[tuple[str, Call]]) -> list[Reply | SharedLimitsError]:
        """Make these calls, each for the port of that name, in one round trip."""
        try:
            results = self._send(calls)
            unknown = redis.exceptions.NoScriptError
            if again := [at for at, each in enumerate(results) if isinstance(each, unknown)]:
                self._lacks_script = True
                for at, result in zip(again, self._send([calls[at] for at in again]), strict=True):
                    results[at] = result
        except Exception as error:  # A bad option in the URL may raise anything.
            results = [error] * len(calls)
        self._lacks_script &= all(isinstance(each, Exception) for each in results)
        return [self._read(result) for result in results]

    def next_woken(self, link: str, timeout: float) -> str | None:
        """Wait for the name of one of the link's accounts that may go sooner than it was told."""
        try:
            woken = self._client.blpop([_WAKE + link], timeout)
        except Exception as error:
            raise self._failure(error) from None
        return str(woken[1]) if woken else None

    def _send(self, calls: Sequence[tuple[str, Call]]) -> list[Any]:
        pipeline = self._client.pipeline(transaction=False)
        for name, call in calls:
            prefix = f"issue:{{{name}}}:".encode(errors="surrogatepass")
            keys = prefix + b"state", prefix + b"dates", prefix + b"amounts", _WAKE, _LOADED
            if self._lacks_script:
                pipeline.eval(SCRIPT, len(keys), *keys, msgspec.json.encode(call), "loads")
            else:
                pipeline.evalsha(self._digest, len(keys), *keys, msgspec.json.encode(call))
        return pipeline.execute(raise_on_error=False)

    def _read(self, result: object) -> Reply | SharedLimitsError:
        if isinstance(result, Exception):
            return self._failure(result)
        return msgspec.convert(result, Reply, strict=False)

    def _failure(self, error: Exception) -> SharedLimitsError:
        # After a failover, the connections that stay open lead to a server that is read-only.
        self._client.connection_pool.disconnect(inuse_connections=False)
        options = self._client.get_connection_kwargs()
        place = options.get("path") or f"{options.get('host')}:{options.get('port', 6379)}"
        reason = str(error)
        if options.get("password"):
            reason = reason.replace(options["password"], "***")
        denied = redis.AuthenticationError, redis.exceptions.NoPermissionError
        # A command that is denied inside the script has no error class of its own.
        is_denied = isinstance(error, denied) or _DENIED_IN_SCRIPT.search(reason)
        kind = Refused if is_denied else SharedLimitsError
        return kind(f"cannot use the Redis server at {place}: {reason}")
