"""Trace files: JSON Lines in UTF-8, one run to a line."""

import json
import os
import warnings
from collections.abc import Iterable, Iterator

from issue_spec.atomic_write import atomic_write
from issue_spec.errors import TraceError
from issue_spec.trace import Trace

LONGEST_LINE = 2**30
# A crash can leave blocks of zeros, and files joined end to end keep their byte order marks.
_PADDING = " \t\n\0\ufeff"


class TornTraceWarning(UserWarning):
    """A line was cut short, as by a crash while it was written. That run is lost."""


def trace_line(trace: Trace) -> str:
    """One line of a trace file, with its newline. It is ASCII, so no tear splits a character."""
    return json.dumps(trace.to_dict(), separators=(",", ":")) + "\n"


def write_traces(path: str | os.PathLike[str], traces: Iterable[Trace]) -> None:
    """Write a trace file. A file that is already there is replaced whole or not at all."""
    with atomic_write(path) as file:
        file.writelines(map(trace_line, traces))


def read_traces(path: str | os.PathLike[str]) -> list[Trace]:
    """Read a trace file. A torn line is skipped with a warning; other faults raise `TraceError`."""
    return list(iter_traces(path))


def iter_traces(path: str | os.PathLike[str]) -> Iterator[Trace]:
    """`read_traces`, one run at a time."""
    torn = []
    for place, line in _lines(path):
        if trace := _parse(line, place):
            yield trace
        else:
            torn.append(place)
    for place in torn:  # Not before, as the first line of any indented JSON looks torn.
        warnings.warn(f"{place} is cut short; that run is left out", TornTraceWarning, 3)


def _lines(path: str | os.PathLike[str]) -> Iterator[tuple[str, str]]:
    with open(path, encoding="utf-8") as file:
        try:
            for number, line in enumerate(iter(lambda: file.readline(LONGEST_LINE), ""), 1):
                if len(line) == LONGEST_LINE:
                    raise TraceError(f"{path}: line {number}: longer than 1 GiB")
                if text := line.strip(_PADDING):
                    yield f"{path}: line {number}", text
        except UnicodeDecodeError:
            raise TraceError(f"{path}: not UTF-8 text; save it as UTF-8") from None


def _parse(line: str, place: str) -> Trace | None:
    """The line's trace, or None if it is torn."""
    try:
        return Trace.from_dict(json.loads(line))
    except json.JSONDecodeError as error:
        if _is_torn(line, error):
            return None
        fault = error.msg if line.startswith("{") else "this is no trace file"
        cause = f"{fault}; each line must hold one whole trace"
        raise TraceError(f"{place}, column {error.colno}: {cause}") from None
    except RecursionError:
        raise TraceError(f"{place}: nested too deeply to be a trace") from None
    except (TraceError, ValueError) as error:
        raise TraceError(f"{place}: {error}") from None


def _is_torn(line: str, error: json.JSONDecodeError) -> bool:
    """Whether the line begins an object and is sound up to its last, unfinished token."""
    rest = line[error.pos :]
    ends_early = error.msg.startswith("Unterminated") or not set(rest) & set(',:"{}[] ')
    return line.startswith("{") and ends_early and error.msg != "Extra data"
