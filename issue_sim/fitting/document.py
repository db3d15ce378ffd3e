"""A model file in the making: its keys, some with a comment, and their text as TOML."""

import json
import re
from collections.abc import Iterator, Sequence
from decimal import Decimal
from textwrap import wrap
from typing import Any, NamedTuple

from issue_sim.errors import MAX_DURATION_NS
from issue_sim.formatting import printable
from issue_sim.model.files import UNITS

Keys = dict[str, Any]

_WIDTH = 100
_MOST_IN_ROWS = 200  # A longer list is not for reading, and stays on one line.
_LITERAL = re.compile(r"[\n -&(-~]*")
_TABLES_OF_NAMES = ("ports", "workloads", "ops")
_SECTIONS = (*_TABLES_OF_NAMES, "arrivals", "recorded")


class Noted(NamedTuple):
    """A value, and what a reader should know about it."""

    value: Any
    comment: str


def about(ns: float) -> str:
    """A measured time, to four figures."""
    return exactly(round(ns, -9) if ns >= 1_000 * UNITS["s"] else rounded(ns, 4))


def exactly(ns: float) -> str:
    """A time that was a setting, to the nanosecond."""
    rest, text = max(0, min(round(ns), MAX_DURATION_NS)), ""
    if rest >= 1_000 * UNITS["s"] or not rest % UNITS["m"]:
        for unit in "hm":
            whole, rest = divmod(rest, UNITS[unit])
            text += f"{whole}{unit}" if whole else ""
    if not rest:
        return text or "0s"
    unit = next(unit for unit in ("s", "ms", "us", "ns") if rest >= UNITS[unit])
    return f"{text}{Decimal(rest) / UNITS[unit]:f}{unit}"


def four_figures(amount: float) -> float:
    """A measured amount, to four figures, and whole if it can be."""
    return round(amount) if amount >= 1_000 or rounded(amount, 4) % 1 == 0 else rounded(amount, 4)


def rounded(amount: float, figures: int) -> float:
    """To so many significant figures."""
    return float(f"{amount:.{figures}g}")


def as_name(text: str) -> str:
    """The text as a file can hold it: not empty, and without halves of surrogate pairs."""
    return text.encode(errors="replace").decode() or "unnamed"


def stated(**keys: Any) -> Keys:
    """The keys whose value is not empty, zero, false or None."""
    return {key: value for key, value in keys.items() if value}


def plain(value: Any) -> Any:
    """The data without its comments."""
    if isinstance(value, Noted):
        return plain(value.value)
    return {key: plain(item) for key, item in value.items()} if isinstance(value, dict) else value


def as_toml(heading: Sequence[str], document: Keys) -> str:
    """The file, under the paragraphs of `heading`. Libraries are slow or write no comments."""
    lines = [line for text in heading for line in wrap(_escaped(text), _WIDTH - 2)]
    return "\n".join([*(f"# {line}" for line in lines), "", *_section((), document)]) + "\n"


def _section(path: tuple[str, ...], table: Keys) -> Iterator[str]:
    # Keys and names alternate along a path, and a table of names holds only tables.
    of_names = len(path) % 2 and path[-1] in _TABLES_OF_NAMES
    inner = dict(table) if of_names else {key: table[key] for key in _SECTIONS if key in table}
    if path[:1] == ("recorded",):  # Its tables are too long to stand inline.
        inner = {key: each for key, each in table.items() if isinstance(each, dict)}
    if path and not (of_names and table):
        yield from ("", f"[{'.'.join(map(_key, path))}]")
    for key, value in table.items():
        if key not in inner:
            comment = f"  # {_escaped(value.comment)}" if isinstance(value, Noted) else ""
            yield f"{_key(key)} = {_value(plain(value))}{comment}"
    for key, section in inner.items():
        yield from _section((*path, key), section)


def _key(key: str) -> str:
    return key if re.fullmatch(r"[A-Za-z0-9_-]+", key) else _value(key)


def _value(value: Any) -> str:
    """Text, numbers and truth values are written as in JSON. A long list is laid out in rows."""
    if isinstance(value, dict):
        return f"{{{', '.join(f'{_key(key)} = {_value(each)}' for key, each in value.items())}}}"
    if isinstance(value, str) and len(value) > _WIDTH and _LITERAL.fullmatch(value):
        return f"'''\n{value}'''"  # The recorded runs, which are far quicker to read so.
    if not isinstance(value, list):
        return _escaped(json.dumps(value, ensure_ascii=False))
    items = list(map(_value, value))
    per_row = max(1, (_WIDTH - 4) // (max(map(len, items), default=0) + 2))
    if not per_row < len(items) <= _MOST_IN_ROWS:
        return f"[{', '.join(items)}]"
    rows = (", ".join(items[first : first + per_row]) for first in range(0, len(items), per_row))
    return "[\n" + "".join(f"    {row},\n" for row in rows) + "]"


def _escaped(text: str) -> str:
    """TOML lets a name hold characters that would upset a terminal or an editor."""
    return printable(as_name(text), lambda char: f"\\U{ord(char):08x}")
