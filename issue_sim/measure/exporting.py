"""Results as plain data: nested for JSON, or flat for a table."""

from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from math import isfinite
from typing import Any

Row = dict[str, Any]


def as_dict(result: Any) -> dict[str, Any]:
    """A result's fields, but for those that are marked as only for the pictures."""
    shown = [part.name for part in fields(result) if not part.metadata]
    return {name: _plain(getattr(result, name)) for name in shown}


def _plain(value: Any) -> Any:
    if is_dataclass(value):
        return as_dict(value)
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not isfinite(value):
        return None
    return value


def as_row(result: Any) -> Row:
    """The same, with no nesting."""
    return dict(_cells("", as_dict(result)))


def _cells(column: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Nested values under dotted column names, such as `wall.p95` and `rates.0.limit`."""
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _cells(f"{column}.{key}" if column else str(key), item)
    else:
        yield column, value
