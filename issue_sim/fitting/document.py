"""A model file in the making: its keys, some with a comment, and their text as TOML."""

from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from textwrap import wrap
from typing import Any, NamedTuple

import tomlkit
from tomlkit.items import Item

from issue_sim.model.durations import UNITS
from issue_sim.model.limits import MAX_DURATION_NS

Table = dict[str, Any]

_WIDTH = 100
_MOST_OPS_IN_FULL = 25  # Beyond that, each op gets one line.
_MOST_IN_ROWS = 500  # Beyond that, tomlkit is slow to lay a list out in rows.
_TABLES_OF_TABLES = ("ports", "workloads", "ops")
_SECTIONS = (*_TABLES_OF_TABLES, "arrivals")


class Noted(NamedTuple):
    """A value or a table, and what a reader should know about it."""

    value: Any
    comment: str


def about(ns: float) -> str:
    """A measured time, to four figures."""
    return exactly(round(ns, -9) if ns >= 1_000 * UNITS["s"] else float(f"{ns:.4g}"))


def exactly(ns: float) -> str:
    """A time that was a setting, to the nanosecond."""
    rest = max(0, min(round(ns), MAX_DURATION_NS))
    text = ""
    if rest >= 1_000 * UNITS["s"] or not rest % UNITS["m"]:
        for unit in "hm":
            whole, rest = divmod(rest, UNITS[unit])
            text += f"{whole}{unit}" if whole else ""
    if not rest:
        return text or "0s"
    unit = next(unit for unit in ("s", "ms", "us", "ns") if rest >= UNITS[unit])
    return f"{text}{Decimal(rest) / UNITS[unit]:f}{unit}"


def figure(amount: float) -> float:
    """A measured amount, to four figures, and whole if it can be."""
    rounded = float(f"{amount:.4g}")
    return round(amount) if amount >= 1_000 or rounded.is_integer() else rounded


def three_figures(amount: float) -> float:
    """An estimate, with no more precision than it can have."""
    return float(f"{amount:.3g}")


def as_name(text: str) -> str:
    """The text as a file can hold it: not empty, and without halves of surrogate pairs."""
    return text.encode(errors="replace").decode() or "unnamed"


def plain(value: Any) -> Any:
    """The data without its comments."""
    if isinstance(value, Noted):
        return plain(value.value)
    return {key: plain(item) for key, item in value.items()} if isinstance(value, dict) else value


def as_toml(heading: Sequence[str], document: Table) -> str:
    """The file, with the paragraphs of `heading` as a comment at its top."""
    head = (line for paragraph in heading for line in _comment(paragraph))
    return "\n".join([*head, "", *_table((), document)]) + "\n"


def _table(path: tuple[str, ...], entry: Table | Noted) -> Iterator[str]:
    """tomlkit writes a key at a time, since the cost of its tables grows with their square."""
    table, comment = entry if isinstance(entry, Noted) else (entry, "")
    # Keys and names alternate along a path, and a table of names holds only tables.
    of_names = len(path) % 2 and path[-1] in _TABLES_OF_TABLES
    brief = of_names and path[-1] == "ops" and len(table) > _MOST_OPS_IN_FULL
    inner = [] if brief else [key for key in (table if of_names else _SECTIONS) if key in table]
    if path and (len(inner) < len(table) or not table):
        yield from ("", *_comment(comment), f"[{_printable(tomlkit.key(path).as_string())}]")
    for key, value in table.items():
        if brief:
            yield _line(key, _item(plain(value), fold=False))
        elif not (of_names or key in _SECTIONS):
            yield from _pair(key, value)
    for key in inner:
        yield from _table((*path, key), table[key])


def _pair(key: str, entry: Any) -> Iterator[str]:
    value, comment = entry if isinstance(entry, Noted) else (entry, "")
    line = _line(key, _item(value, fold=len(str(value)) > _WIDTH - 15))
    if comment and len(line) + len(comment) + 4 <= _WIDTH:
        yield f"{line}  {_comment(comment)[0]}"
    else:
        yield from (*_comment(comment), line)


def _line(key: str, item: Item) -> str:
    text = f"{tomlkit.key(key).as_string()} = {item.as_string()}"
    return "\n".join(map(_printable, text.split("\n")))


def _item(value: Any, fold: bool) -> Item:
    """With `fold`, the outermost lists go on lines of their own."""
    if isinstance(value, Mapping):
        table = tomlkit.inline_table()
        table.update({key: _item(each, fold) for key, each in value.items()})
        return table
    if not isinstance(value, list):
        item: Item = tomlkit.item(value)
        return item
    array, items = tomlkit.array(), [_item(each, False) for each in value]
    if not fold or len(items) > _MOST_IN_ROWS:
        array.extend(items)
        return array.multiline(fold)
    per_row = max(1, (_WIDTH - 4) // max(len(each.as_string()) + 2 for each in items))
    for first in range(0, len(items), per_row):
        array.add_line(*items[first : first + per_row])
    array.add_line(indent="")
    return array


def _comment(text: str) -> list[str]:
    return wrap(_printable(text), _WIDTH, initial_indent="# ", subsequent_indent="#   ")


def _printable(text: str) -> str:
    """TOML lets a name hold characters that would upset a terminal or an editor."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in text)
