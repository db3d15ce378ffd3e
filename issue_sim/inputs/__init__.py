"""The readers, each of which makes a `History`, and the notes on what they leave out.

`loading` chooses one. Rows of any origin go through `tables`, and graphs through `jobs`.
"""

from collections.abc import Iterator, Sequence

from issue_sim.errors import quoted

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
