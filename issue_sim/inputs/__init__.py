"""The readers, each of which makes a `History`, and the notes that they share.

`loading` chooses one. Rows of any origin go through `tables`.
"""

from collections.abc import Iterator, Sequence

from issue_sim.errors import quoted
from issue_sim.history.records import UNKNOWN, History

_MOST_LINES = 5


def note_on(what: str, names: Sequence[str]) -> Iterator[str]:
    """A note with the number of `names` and the first of them, if there are any."""
    if names:
        yield f"{what}: {len(names):,}, such as {quoted(names[0])}."


def left_out(reason: str, lines: Sequence[int], counted: str = "line", work: str = "") -> str:
    """That the rows on these `lines` are not used. `counted` is what the numbers count."""
    plural = "s" if len(lines) > 1 else ""
    shown = ", ".join(map(str, lines[:_MOST_LINES])) + (", ..." if lines[_MOST_LINES:] else "")
    return f"{len(lines):,} row{plural} left out: {reason} ({counted}{plural} {shown}){work}."


def with_graph_checked(history: History, graph_file: str, clock_error_ns: int) -> History:
    """With a note if jobs began before a dep ended, as they can if the graph is out of date."""
    jobs = history.jobs
    early = (jobs.started != UNKNOWN) & (jobs.started + clock_error_ns < history.deps_ended)
    what = f"{graph_file} seems to have changed. Tasks that began before a dep ended"
    return history.with_notes(note_on(what, jobs.name[early].tolist()))
