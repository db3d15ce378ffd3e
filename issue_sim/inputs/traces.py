"""Traces from files, each with where it came from."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from issue_sim.errors import InputError
from issue_spec import Trace
from issue_spec.trace_file import iter_traces


class Recording(NamedTuple):
    """A trace, the file that it came from if any, and its number there, from 1."""

    trace: Trace
    file: Path | None
    number: int

    @property
    def clock(self) -> tuple[str, Path | None]:
        """Recordings that differ in this are surely of different clocks."""
        return self.trace.clock, self.file if self.trace.clock == "virtual" else None

    @property
    def title(self) -> str:
        """What a message calls it."""
        return f"{self.file.name if self.file else 'run'} #{self.number}"


def read_recordings(files: Iterable[Path]) -> Iterator[Recording]:
    """Each file once, a run at a time."""
    for file in {file.resolve(): file for file in files}.values():
        number = 0
        try:
            for number, trace in enumerate(iter_traces(file), 1):
                yield Recording(trace, file, number)
        except OSError as error:
            raise InputError(error.strerror or "cannot be read", file=file) from None
        if not number:
            raise InputError("there is no whole trace in this file", file=file)


def as_recordings(traces: Iterable[Trace]) -> Iterator[Recording]:
    """Traces that came from no file."""
    return (Recording(trace, None, number) for number, trace in enumerate(traces, 1))
