"""From a path to text, and from text to plain data, durations (`1h30m`) and rates (`40/h`)."""

import json
import re
import tomllib
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import accumulate
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from issue_sim.errors import (
    MAX_DURATION_NS,
    MAX_FILE_BYTES,
    MAX_NESTING,
    MAX_SLOTS,
    MAX_YEARS,
    InputError,
    quoted,
)
from issue_spec.limits import NS_PER_SECOND

_SPELLINGS = {
    1: "ns nanosecond nanoseconds nanos",
    10**3: "us \N{GREEK SMALL LETTER MU}s microsecond microseconds micros",
    10**6: "ms msec msecs millisecond milliseconds millis",
    NS_PER_SECOND: "s sec secs second seconds",
    60 * NS_PER_SECOND: "m min mins minute minutes",
    3_600 * NS_PER_SECOND: "h hr hrs hour hours",
    86_400 * NS_PER_SECOND: "d day days",
    604_800 * NS_PER_SECOND: "w wk week weeks",
}
UNITS = {name: ns for ns, names in _SPELLINGS.items() for name in names.split()}

_LONGEST_TEXT = 100
_NUMBER = r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[+-]?[0-9]{1,3})?"
_BARE = re.compile(_NUMBER)
_TERM = re.compile(rf"({_NUMBER})\s*([^\W\d_]+)(?:,?\s+(?:and\s+)?)?")
_DAYS = r"([0-9]+)(?: ?d(?:ays?)?,? |-)"
_CLOCK = re.compile(rf"(?:{_DAYS})?([0-9]+):([0-5][0-9]):([0-5][0-9](?:\.[0-9]+)?)")
_ISO = re.compile(rf"p(?=.)({_NUMBER}d)?(?:t(?=.)({_NUMBER}h)?({_NUMBER}m)?({_NUMBER}s)?)?")
_RATE = re.compile(rf"({_NUMBER})\s*(?:/|per\s)\s*(.+)")


def parse_duration(value: float | str, unit_ns: int = NS_PER_SECOND) -> int:
    """Nanoseconds, from text or from a number, which counts in seconds or else in `unit_ns`."""
    if isinstance(value, str):
        exact = _parse_text(value, unit_ns)
    elif not value >= 0:
        raise InputError(f"a duration cannot be negative or NaN, and {quoted(value)} is")
    else:
        # A float's shortest spelling is what the user wrote, so 0.1 is 100,000,000 ns exactly.
        exact = value * unit_ns if isinstance(value, int) else Decimal(str(value)) * unit_ns
    if exact > MAX_DURATION_NS:
        raise InputError(f"{quoted(value)} is longer than the limit of {MAX_YEARS} years")
    return round(exact)


def parse_rate(value: float | str, *, or_zero: bool = False) -> float:
    """Events per second, from a number or from text such as `40/h` or `3 per 5 min`."""
    per_second = 0 if isinstance(value, str) and value.strip() == "0" else value
    if isinstance(per_second, str):
        match = len(per_second) <= _LONGEST_TEXT and _RATE.fullmatch(per_second.strip().casefold())
        if not match:
            raise InputError(f"{quoted(value)} is no rate; write one like '40/h' or '3 per 5 min'")
        events, span = match.groups()
        span_ns = parse_duration(f"1{span}" if span.isalpha() else span)
        per_second = float(events) * NS_PER_SECOND / span_ns if span_ns else float("inf")
    if or_zero and per_second == 0:
        return 0.0
    if not NS_PER_SECOND / MAX_DURATION_NS <= per_second <= NS_PER_SECOND:
        limits = f"one in {MAX_YEARS} years and one a nanosecond"
        raise InputError(f"a rate lies between {limits}, and {quoted(value)} does not")
    return per_second


def _parse_text(written: str, unit_ns: int) -> Decimal | int:
    text = written.strip().casefold()
    if not text or len(text) > _LONGEST_TEXT:
        raise _no_duration(written)
    if _BARE.fullmatch(text):
        return Decimal(text) * unit_ns
    if clock := _CLOCK.fullmatch(text):
        text = "{}d{}h{}m{}s".format(*clock.groups("0"))
    elif iso := _ISO.fullmatch(text):
        text = "".join(iso.groups(""))
    total, position, last_unit_ns = Decimal(0), 0, None
    while position < len(text):
        term = _TERM.match(text, position)
        if term is None:
            raise _no_duration(written)
        number, unit = term.groups()
        if unit not in UNITS:
            raise InputError(
                f"unknown unit {quoted(unit)} in {quoted(written)}; use ns, us, ms, s, m, h, d or w"
            )
        if last_unit_ns is not None and UNITS[unit] >= last_unit_ns:
            raise InputError(f"the units in {quoted(written)} must go from larger to smaller")
        total += Decimal(number) * UNITS[unit]
        position, last_unit_ns = term.end(), UNITS[unit]
    return total


def _no_duration(written: str) -> InputError:
    if re.match(r"\s*-\s*[0-9.]", written):
        advice = "it cannot be negative"
    elif re.fullmatch(r"\s*\d+:\d\d(\.\d+)?\s*", written):
        advice = "it could be h:mm or m:ss, so write h:mm:ss"
    elif re.search(r"\d,\d", written):
        advice = "write decimals with a point, and thousands with no separator"
    else:
        advice = "write one like '250ms', '1.5 min' or '1h30m'"
    return InputError(f"{quoted(written)} is no duration; {advice}")


DateOrder = Literal["dmy", "mdy", "ymd"]

_ENCODING_ADVICE = "save it as UTF-8, or name its encoding, as in --encoding cp1252 or utf-16"
_TOO_MANY_DIGITS = "a number has too many digits"
_NO_SPACE = re.compile(r"\S")
_SURROGATE = re.compile("[\ud800-\udfff]")
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
# Strings of JSON's one kind and TOML's four, comments, and all else that is no bracket.
_NO_BRACKETS = re.compile(
    r"""(?:[^][{}"'#]++|\#.*+"""
    r"""|"{3}(?:[^"\\]++|\\[\s\S]|"(?!""))*+"{0,5}|"(?:[^"\\\n]++|\\.)*+"?"""
    r"""|'{3}(?:[^']++|'(?!''))*+'{0,5}|'[^'\n]*+'?)++"""
)


_files_read: ContextVar[list[Path]] = ContextVar("files_read")


@dataclass(frozen=True, slots=True)
class ReadOptions:
    """What a file cannot say for itself. Errors ask for these by the command's flags.

    `encoding` holds for any file. For task tables, `columns` maps roles to headers, and
    `date_order` settles dates like 01/02/2024. `workflow` has the graph of GitHub Actions jobs,
    and `build_file` that of a ninja log. `cores` is how many the recording machine had.
    """

    encoding: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    date_order: DateOrder | None = None
    workflow: Path | None = None
    cores: int | None = None
    build_file: Path | None = None

    @classmethod
    def of(
        cls,
        encoding: str | None = None,
        columns: Mapping[str, str] | None = None,
        date_order: str | None = None,
        workflow: str | PathLike[str] | None = None,
        cores: int | None = None,
        build_file: str | PathLike[str] | None = None,
    ) -> "ReadOptions":
        """The options as a user gives them."""
        if cores is not None and not (isinstance(cores, Integral) and 1 <= cores <= MAX_SLOTS):
            raise InputError(f"expected a whole number from 1, not {quoted(cores)}", "--cores")
        cores = cores and int(cores)
        workflow, build_file = (Path(path) if path else None for path in (workflow, build_file))
        match date_order and date_order.casefold():
            case None | "dmy" | "mdy" | "ymd" as order:
                return cls(encoding, columns or {}, order, workflow, cores, build_file)
        raise InputError(f"{quoted(date_order)} is not dmy, mdy or ymd", "--date-order")


@contextmanager
def files_read() -> Iterator[list[Path]]:
    """A list that gathers every file read in the block, so that a command can spare them all."""
    paths: list[Path] = []
    token = _files_read.set(paths)
    try:
        yield paths
    finally:
        _files_read.reset(token)


def mark_read(path: Path) -> None:
    """Count `path` among the `files_read`."""
    _files_read.get([]).append(path)


def read_text(path: Path, encoding: str | None) -> str:
    """The file's text, with any kind of line end as a newline, and without a byte order mark."""
    mark_read(path)
    try:
        with path.open(encoding=encoding or "utf-8") as file:
            too_large = path.stat().st_size > MAX_FILE_BYTES
            text = "" if too_large else file.read(MAX_FILE_BYTES + 1)  # a pipe has no size
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror or error}") from None
    except LookupError:
        raise InputError(f"unknown encoding {quoted(encoding)}", "--encoding") from None
    except UnicodeError:
        raise InputError(f"this is not {encoding or 'UTF-8'} text; {_ENCODING_ADVICE}") from None
    if too_large or len(text) > MAX_FILE_BYTES:
        raise InputError(f"the file is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
    if (nul := text.find("\0")) >= 0:
        line = text.count("\n", 0, nul) + 1
        raise InputError(
            f"a NUL character is no text; remove it, or {_ENCODING_ADVICE}", f"line {line}"
        )
    text = text.removeprefix("\N{ZERO WIDTH NO-BREAK SPACE}")
    if not text or text.isspace():
        raise InputError("the file is empty")
    return text


def parse_toml(text: str) -> dict[str, Any]:
    """The data in a TOML document."""
    _check_nesting(text)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        cause, _, place = str(error).removesuffix(")").rpartition(" (at ")
        if at := re.fullmatch(r"line (\d+), column (\d+)", place):
            raise _invalid("TOML", cause, text, int(at[1]), int(at[2])) from None
        raise InputError(f"not valid TOML: {cause}", place) from None
    except ValueError:
        raise InputError(_TOO_MANY_DIGITS) from None


def parse_json(text: str) -> Any:
    """The data in a JSON document. A repeated key is refused, since one value would be lost."""
    with _reading_json(text) as decoder:
        return decoder.decode(text)


def json_items(text: str) -> Iterator[Any]:
    """One at a time, the documents that follow one another. A list gives its items instead."""

    def skip(at: int) -> int:
        return found.start() if (found := _NO_SPACE.search(text, at)) else len(text)

    with _reading_json(text) as decoder:
        at = skip(0)
        while at < len(text):
            if text[at] != "[":
                item, at = decoder.raw_decode(text, at)
                yield item
            elif text.startswith("]", end := skip(at + 1)):
                at = end + 1
            else:
                while not text.startswith("]", at):
                    item, at = decoder.raw_decode(text, skip(at + 1))
                    if not text.startswith((",", "]"), at := skip(at)):
                        raise json.JSONDecodeError("Expecting ',' or ']'", text, at)
                    yield item
                at += 1
            at = skip(at)


@contextmanager
def _reading_json(text: str) -> Iterator[json.JSONDecoder]:
    _check_nesting(text)
    hook = _checked_text if _ESCAPED_SURROGATE.search(text) else _checked_keys
    try:
        yield json.JSONDecoder(object_pairs_hook=hook)
    except json.JSONDecodeError as error:
        before, after = text[: error.pos].rstrip(), text[error.pos :]
        if after.startswith(("//", "/*", "#")):
            cause = "it allows no comments, as TOML does"
        elif before.endswith(",") and after.startswith(("}", "]")):
            cause = "it allows no comma before a closing bracket"
        else:
            cause = error.msg.removesuffix(" at")
        raise _invalid("JSON", cause, text, error.lineno, error.colno) from None
    except ValueError:
        raise InputError(_TOO_MANY_DIGITS) from None


def _checked_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table = dict(pairs)
    if len(table) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise InputError(f"the key {quoted(key)} stands twice in one object")
    return table


def _checked_text(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, value in pairs:
        for text in (key, value):
            if isinstance(text, str) and not text.isascii() and _SURROGATE.search(text):
                raise InputError(f"{quoted(text)} has half of a surrogate pair, which is no text")
    return _checked_keys(pairs)


def _invalid(language: str, cause: str, text: str, line: int, column: int) -> InputError:
    """Quoting the spot shows what an editor hides, such as a no-break space."""
    spot = text.split("\n", line)[line - 1][max(0, column - 30) : column + 30].strip(" ")
    if spot.startswith("```"):
        cause = "remove the code fence"
    elif language == "TOML" and re.search(r"= *[0-9.]+ ?[a-z/]+ *(?:[,}#]|$)", spot):
        cause = "a value with a unit needs quotes"
    near = f", near {quoted(spot)}" if spot else ""
    return InputError(f"not valid {language}: {cause}{near}", f"line {line}, column {column}")


def _check_nesting(text: str) -> None:
    """The parsers recurse, and how deep they get depends on the interpreter and on the caller."""
    steps = (1 if bracket in "[{" else -1 for bracket in _NO_BRACKETS.sub("", text))
    if max(accumulate(steps), default=0) > MAX_NESTING:
        raise InputError(f"values are nested too deeply; the limit is {MAX_NESTING} levels")
