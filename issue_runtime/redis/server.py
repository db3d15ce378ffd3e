"""The Redis server's side of a shared port: the call that `limits.lua` takes, and its reply."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.resources import files
from math import ceil
from typing import Any, NamedTuple, TypedDict
from urllib.parse import urlsplit

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from issue_spec import IssueError
from issue_spec.limits import RateLimit, Spend
from issue_spec.machine.meter import exact

MILLION = 1_000_000  # Microseconds in a second, and the parts that an amount is counted in.
SCRIPT = files("issue_runtime.redis").joinpath("limits.lua").read_text("utf-8")

Amounts = dict[str, int]


class SharedLimitsError(IssueError):
    """The Redis server has never answered, or refuses this client."""


class Refused(SharedLimitsError):
    """Trying again will not help."""


class Rate(TypedDict):
    per: int
    unit: str
    limit: int  # For the request of the same call.


class Charge(TypedDict):
    id: str
    at: int
    amounts: Amounts


class Request(TypedDict):
    id: str
    slots: int
    amounts: Amounts
    low: bool
    size: int | None
    since: int | None  # When this process began to wait, if it has been told.


class Call(TypedDict):
    """All that a process holds and wants. Times are the server's, and `hold` is a duration."""

    process: str
    serial: int
    lease: int
    epoch: int | None
    slots: int
    hold: int
    held_until: int
    rates: list[Rate]
    charges: list[Charge]
    request: Request | None


class Reply(NamedTuple):
    """`answer` is "granted", "idle", or what the request waits for until `due`.

    A new `epoch` means that the server may have lost its data.
    """

    answer: str
    now: int
    due: int
    epoch: int
    held_until: int
    totals: list[int]


def amounts_of(spend: Spend) -> Amounts:
    """A spend as the server counts it."""
    return {_unit(unit): ceil(exact(amount) * MILLION) for unit, amount in spend.items()}


def cost_of_issue(spend: Spend) -> Amounts:
    """The same, with the issue itself."""
    return {_unit(None): MILLION, **amounts_of(spend)}


def rate_of(rate: RateLimit, low: bool) -> Rate:
    """A rate as it applies to an op, which has a negative priority if `low` (K6)."""
    limit = exact(rate.limit) * (1 - exact(rate.reserve) if low else 1)
    return Rate(per=-(-rate.per_ns // 1000), unit=_unit(rate.unit), limit=ceil(limit * MILLION))


def _unit(unit: str | None) -> str:
    return "issues" if unit is None else f"unit {unit}"


def connect(url: str, timeout: float) -> redis.Redis:
    """A client, not yet connected. No error quotes the URL, as any part may be the password."""
    try:
        parts = urlsplit(url)
        # A password with one of /?# in it would pass for a host, a port or a path.
        if parts.scheme == "unix" or "@" not in parts.path + parts.query + parts.fragment:
            return redis.Redis.from_url(
                url,
                socket_timeout=timeout,
                socket_connect_timeout=timeout,
                retry=Retry(NoBackoff(), 0),
            )
    except (ValueError, TypeError):
        pass
    raise ValueError(
        "a Redis URL is redis://[[USER]:PASSWORD@]HOST[:PORT][/DB], rediss://... or unix://PATH, "
        "with any of /?#@ in the password percent-encoded"
    )


class Server:
    """One port's keys on the server. Each method blocks, and raises `SharedLimitsError`."""

    def __init__(self, client: redis.Redis, name: str) -> None:
        self._client = client
        self._script = client.register_script(SCRIPT)
        self._keys = [f"issue:{{{name}}}:{part}" for part in ("state", "dates", "amounts", "wake:")]

    def exchange(self, call: Call) -> Reply:
        """One round trip."""
        with self._explained():
            answer, now, due, epoch, held_until, totals = self._script(self._keys, [_json(call)])
        text = answer.decode() if isinstance(answer, bytes) else answer
        return Reply(text, now, due, epoch, held_until, list(map(int, totals)))

    def is_woken(self, process: str, timeout: float) -> bool:
        """Wait for word that this process's request may now be granted sooner."""
        with self._explained():
            return self._client.blpop([self._keys[-1] + process], timeout) is not None

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # A bad option in the URL may raise anything.
            options = self._client.get_connection_kwargs()
            place = options.get("path") or f"{options.get('host')}:{options.get('port', 6379)}"
            reason = str(error)
            if options.get("password"):
                reason = reason.replace(options["password"], "***")
            denied = redis.AuthenticationError, redis.exceptions.NoPermissionError
            kind = Refused if isinstance(error, denied) else SharedLimitsError
            raise kind(f"cannot use the Redis server at {place}: {reason}") from None


def _json(call: Call) -> str:
    """Lua takes a null for true, so what is None is left out."""

    def given(fields: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in fields.items() if value is not None}

    request = call["request"]
    return json.dumps(given({**call, "request": request and given(request)}), ensure_ascii=False)
