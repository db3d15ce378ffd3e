"""The order in which a table's tasks are served."""

import re
from collections.abc import Sequence
from unicodedata import normalize

from issue_sim.errors import InputError, quoted
from issue_sim.inputs.tables.entries import Entry
from issue_sim.inputs.tables.sheet import Sheet
from issue_sim.inputs.tables.tools import UNKNOWN

_WHOLE = re.compile(r"([-+]?[0-9]{1,10})(?:[.,]0{1,2})?")


def read_priorities(
    sheet: Sheet, entries: Sequence[Entry], chosen: bool
) -> tuple[dict[int, int], list[str]]:
    """The stated priorities by line number, and notes. Words such as P1 have no known order."""
    priorities = {}
    for row in (entry.row for entry in entries if "priority" in entry.row.cells):
        cell = row.cells["priority"]
        if not (whole := _WHOLE.fullmatch(normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-"))):
            cause, place = f"{quoted(cell)} is no whole number", sheet.place(row, "priority")
            if chosen:
                raise InputError(cause, place)
            return {}, [f"Priorities were ignored, since {cause} ({place})."]
        priorities[row.line] = int(whole[1])
    if sheet.tool is UNKNOWN and not chosen and len(set(priorities.values())) > 1:
        return priorities, ["The higher priority goes first; --column priority= ignores them."]
    return priorities, []
