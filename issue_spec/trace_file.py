"""Trace files: JSON Lines in UTF-8, one run to a line."""

import json
import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Literal, TextIO

import msgspec

from issue_spec.atomic_write import atomic_write
from issue_spec.errors import TraceError
from issue_spec.trace import Trace, checked, to_json

LONGEST_LINE = 2**30
PIECE = 2**22  # A longer line is measured before it is kept.
# A crash can leave blocks of zeros, and files joined end to end keep their byte order marks.
_PADDING = " \t\n\0\ufeff"


class _Head(msgspec.Struct):
    """The keys of a line that are no fields of its trace."""

    format: Literal[1]
    order: list[str] | None = None


_HEAD, _TRACE = msgspec.json.Decoder(_Head), msgspec.json.Decoder(Trace)


class TornTraceWarning(UserWarning):
    """A line was cut short, as by a crash while it was written. That run is lost."""


def trace_line(trace: Trace, name: str | None = None) -> str:
    """One line of a trace file, with its newline. It is ASCII, so no tear splits a character."""
    return to_json(trace, name) + "\n"


def write_traces(path: str | os.PathLike[str], traces: Iterable[Trace]) -> None:
    """Write a trace file. A file that is already there is replaced whole or not at all."""
    with atomic_write(path) as file:
        file.writelines(map(trace_line, traces))


def read_traces(path: str | os.PathLike[str]) -> list[Trace]:
    """Read a trace file. A torn line is skipped with a warning; other faults raise `TraceError`."""
    return list(iter_traces(path))


def iter_traces(path: str | os.PathLike[str]) -> Iterator[Trace]:
    """`read_traces`, one run at a time."""
    torn, number = [], 1
    with open(path, encoding="utf-8") as file:
        try:
            while line := _read_line(file):
                if text := line.strip(_PADDING):
                    if (trace := _parse(text)) is None:
                        torn.append(number)
                    else:
                        yield trace
                number += 1
        except UnicodeDecodeError:
            raise TraceError(f"{path}: not UTF-8 text; save it as UTF-8") from None
        except json.JSONDecodeError as error:
            fault = error.msg if error.doc.startswith("{") else "this is no trace file"
            cause = f"{fault}; each line must hold one whole trace"
            raise TraceError(f"{path}: line {number}, column {error.colno}: {cause}") from None
        except RecursionError:
            raise TraceError(f"{path}: line {number}: nested too deeply to be a trace") from None
        except MemoryError:
            raise TraceError(f"{path}: line {number}: too long for the memory at hand") from None
        except (TraceError, ValueError) as error:
            raise TraceError(f"{path}: line {number}: {error}") from None
    for number in torn:  # Not before, as the first line of any indented JSON looks torn.
        message = f"{path}: line {number} is cut short; that run is left out"
        warnings.warn(message, TornTraceWarning, 3)


def _read_line(file: TextIO) -> str:
    piece = file.readline(PIECE)
    if len(piece) < PIECE:
        return piece
    pieces, length = [piece], len(piece)
    rest_at = file.tell() if file.seekable() else None
    while piece and not piece.endswith("\n"):
        piece = file.readline(PIECE)
        length += len(piece)
        if length > LONGEST_LINE:
            raise TraceError("longer than 1 GiB")
        if rest_at is None:  # A pipe cannot be read twice.
            pieces.append(piece)
    if rest_at is not None and length > PIECE:
        file.seek(rest_at)
        pieces.append(file.readline())
    return "".join(pieces)


def _parse(line: str) -> Trace | None:
    """The line's trace, or None if it is torn: sound up to its last, unfinished token."""
    with suppress(msgspec.DecodeError):
        return checked(_TRACE.decode(line), _HEAD.decode(line).order)
    try:  # `json` is slower, but says where the fault is, and reads a lone surrogate.
        return Trace.from_dict(json.loads(line))
    except json.JSONDecodeError as error:
        rest = line[error.pos :]
        ends_early = error.msg.startswith("Unterminated") or not set(rest) & set(',:"{}[] ')
        if line.startswith("{") and ends_early and error.msg != "Extra data":
            return None
        raise
