"""Bad input: its error, the words that such errors share, and the limits on its size."""

import difflib
import json
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from os import PathLike

from issue_spec.errors import IssueError
from issue_spec.limits import NS_PER_SECOND

MAX_FILE_BYTES = 256 * 2**20
MAX_OPS = 2_000_000  # in one run of each workload, with fan-outs at their mean width
MAX_STEPS = 20_000_000  # the attempts that those ops may make, and their effects
MAX_DEPS = 5_000_000  # in a task table or among copies, where one name can stand for many
MAX_COUNT = 1_000_000
MAX_RUNS = 10_000_000
MAX_OPS_PLAYED = 200_000_000  # in one replication
MAX_ATTEMPTS = 1_000
MAX_EFFECTS = 1_000
MAX_SLOTS = 1_000_000_000
MAX_AMOUNT = 10**18
MAX_FACTOR = 1_000_000  # a scale, a slowdown, or so many times the traffic
MAX_STEPS_IN_A_PERIOD = 100_000
MAX_STEPS_PLAYED = 2_000_000  # of the ports' schedules, in one replication
MAX_P95_OVER_P50 = 10**9  # a lognormal's p95 over its p50
MAX_RUN_DEPTH = 16  # of runs inside the ops of others
MAX_NESTING = 64  # of brackets, in TOML and JSON
MAX_TITLE_ROWS = 50
MAX_YEARS = 100
MAX_DURATION_NS = MAX_YEARS * 365 * 86_400 * NS_PER_SECOND


_LONGEST_QUOTE = 60
_MOST_LISTED = 15
_MOST_COMPARED = 10_000


class InputError(IssueError):
    """Input that cannot be used. `place` is a key, a line or a flag; `file` is where it stands."""

    def __init__(
        self, cause: str, place: str | None = None, file: str | PathLike[str] | None = None
    ) -> None:
        self.cause = cause
        self.place = place
        self.file = None if file is None else str(file)
        super().__init__(self.cause, self.place, self.file)

    def __str__(self) -> str:
        return ": ".join(part for part in (self.file, self.place, self.cause) if part)

    def in_file(self, file: str | PathLike[str] | None) -> "InputError":
        """The same error, naming `file` unless it names one already."""
        return InputError(self.cause, self.place, self.file or file)


@contextmanager
def naming(file: str | PathLike[str] | None) -> Iterator[None]:
    """Make an `InputError` name `file`, unless it names one already."""
    try:
        yield
    except InputError as error:
        raise error.in_file(file) from None


@contextmanager
def placing(place: str) -> Iterator[None]:
    """Make an `InputError` point at `place`, such as a flag and its value."""
    try:
        yield
    except InputError as error:
        raise InputError(error.cause, place) from None


def quoted(value: object) -> str:
    """A user's value as a message shows it: short, on one line, with no control characters."""
    if isinstance(value, dict | list | tuple):
        return "a table" if isinstance(value, dict) else "a list"
    if isinstance(value, int) and abs(value) > 10**30:
        return "a huge number"
    if isinstance(value, str):
        return repr(value if len(value) <= _LONGEST_QUOTE else value[:_LONGEST_QUOTE] + "...")
    return json.dumps(value) if value is None or isinstance(value, bool) else str(value)


def quoted_list(names: Iterable[str]) -> str:
    """The first few of `names`, quoted."""
    shown = [quoted(name) for name in islice(names, _MOST_LISTED + 1)]
    return ", ".join([*shown[:_MOST_LISTED], "..."] if len(shown) > _MOST_LISTED else shown)


def folded(text: str) -> str:
    """`text` without the differences that a reader overlooks: case, spacing and letter forms."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def unknown(kind: str, name: str, known: Iterable[str]) -> str:
    """Say that `name` is no known `kind`, and offer the nearest one or else the choices."""
    choices = list(islice(known, _MOST_COMPARED))
    by_spelling = {folded(choice[:_LONGEST_QUOTE]): choice for choice in choices}
    nearest = difflib.get_close_matches(folded(name[:_LONGEST_QUOTE]), by_spelling, n=1)
    if nearest:
        return f"unknown {kind} {quoted(name)}; did you mean {quoted(by_spelling[nearest[0]])}?"
    return f"unknown {kind} {quoted(name)}; the choices are {quoted_list(choices) or 'none'}"
