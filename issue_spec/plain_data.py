"""A trace's classes to and from what JSON holds. An error names its place, as in `ops.a.slots`."""

import json
import re
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from functools import cache
from typing import Any, Final

import msgspec

from issue_spec.errors import TraceError

_TYPES: Final = {
    "int": "a whole number", "float": "a number", "int | float": "a number", "str": "text",
    "bool": "true or false", "array": "a list", "object": "an object",
}  # fmt: skip

_LARGEST: Final[int] = 10**28  # Below this, no sum or ratio of a trace's numbers leaves a float.
# The least and the most for the numbers under a key, wherever in a trace it stands.
_COUNTS = ["attempt", "attempts", "largest", "number", "per_key", "per_ns", "rules", "size"]
_COUNTS += ["timeout_ns", "window"]
_AMOUNTS = ["backoff_ns", "deadline_ns", "factor", "headroom", "index", "launch_ns", "max_spend"]
_AMOUNTS += ["max_backoff_ns", "max_pending", "max_wait_ns", "request", "revision", "serial"]
_AMOUNTS += ["slots", "spend", "wall_ns"]
_ANY_NUMBER: Final = (-_LARGEST, _LARGEST)
_BOUNDS: Final[dict[str, tuple[float | int, float | int]]] = {
    **dict.fromkeys(_COUNTS, (1, _LARGEST)),
    **dict.fromkeys(_AMOUNTS, (0, _LARGEST)),
    **dict.fromkeys(["limit", "burst"], (1e-28, _LARGEST)),
    **dict.fromkeys(["reserve", "jitter"], (0, 1)),
}


def to_plain(value: Any) -> Any:
    """A dataclass's fields, but for those at their default. Other types are the user's own."""
    if not (defaults := _defaults(value.__class__)):
        return dict(value) if isinstance(value, Mapping) else float(value)
    return {name: item for name, item in _fields(value).items() if item != defaults[name]}


encoder: Final = json.JSONEncoder(separators=(",", ":"), check_circular=False, default=to_plain)


@cache
def _defaults(kind: Any) -> dict[str, object]:
    return {field.name: field.default for field in fields(kind)} if is_dataclass(kind) else {}


def _fields(value: Any) -> dict[str, Any]:
    return getattr(value, "__dict__", None) or {it: getattr(value, it) for it in value.__slots__}


def from_plain(data: Any, kind: Any, item_kinds: dict[str, Any]) -> Any:
    """An instance of the dataclass. `item_kinds` has the type of each mapping's values, by key."""
    try:
        return msgspec.convert(data, kind)
    except msgspec.ValidationError as error:
        raise TraceError(_explain(str(error), data, item_kinds)) from None


def out_of_bounds(value: object, field: str = "") -> str | None:
    """The place of the first such number in the value of this field, and what is wrong with it."""
    if value is None or isinstance(value, str):
        return None
    if isinstance(value, tuple):
        for index, item in enumerate(value):
            if fault := out_of_bounds(item, field):
                return f".{index}{fault}"
    elif isinstance(value, int) or isinstance(value, float):  # noqa: SIM101  (mypyc inlines these.)
        least, most = _BOUNDS.get(field, _ANY_NUMBER)
        if not least <= value <= most:
            bound = f"{most:g} or less" if value > most else f"{least:g} or more"
            return f": expected {bound}, found {str(value).removesuffix('.0'):.40}"
    else:
        items: dict[str, object] = value if isinstance(value, dict) else _fields(value)
        for key, item in items.items():
            if fault := out_of_bounds(item, field if items is value else key):
                return f".{key}{fault}"
    return None


def _explain(message: str, data: Any, item_kinds: dict[str, Any]) -> str:
    """msgspec's message in the words of the docs, with the keys and the value that it omits."""
    cause, *paths = message.rsplit(" - at `$", 1)
    place: list[Any] = []
    for step in re.findall(r"\w+|\[\.\.\.\]", "".join(paths)):
        if step == "[...]":
            step = next(key for key, it in data.items() if not _fits(it, item_kinds[place[-1]]))
        elif step.isdigit():
            step = int(step)
        place.append(step)
        data = data[step]
    if missing := re.fullmatch(r"Object missing required field `(\w+)`", cause):
        return f"{'.'.join(map(str, [*place, missing[1]]))}: this key is required"
    kind = re.match(r"Expected `(.*?)(?: \| null)?`", cause)
    expected = _TYPES.get(kind[1], kind[1]) if kind else "one of the documented values"
    return f"{'.'.join(map(str, place))}: expected {expected}, found {data!r:.40}"


def _fits(value: object, kind: Any) -> bool:
    try:
        msgspec.convert(value, kind)
    except msgspec.ValidationError:
        return False
    return True
