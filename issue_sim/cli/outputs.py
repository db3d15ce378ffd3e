"""All that a command prints or writes. Files are checked before the long work starts.

Users' text stays text: no markup, no control characters.
"""

import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from issue_sim.cli import options
from issue_sim.errors import InputError
from issue_sim.formatting import printable

if TYPE_CHECKING:
    from rich.console import Console

# Wide enough that nothing is folded when the output goes to a file or a pipe.
_UNFOLDED = 10_000


def _console(*, stderr: bool = False) -> "Console":
    from rich.console import Console

    width = None if (sys.stderr if stderr else sys.stdout).isatty() else _UNFOLDED
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


def say(text: str = "", *, style: str | None = None) -> None:
    """Print one paragraph on standard output, in a Rich style such as "bold" or "dim"."""
    _console().print(printable(text), style=style)


def warn(text: str) -> None:
    """Print a remark on standard error, which leaves `--json` output clean."""
    print(f"issue-sim: {printable(text)}", file=sys.stderr)


def complain(text: str) -> None:
    """Print an error on standard error. Its later lines are indented under the first."""
    lines = "\n  ".join(printable(line) for line in text.split("\n"))
    print(f"issue-sim: error: {lines}", file=sys.stderr)


def print_json(data: object) -> None:
    """Print the one JSON document of a `--json` call."""
    print(json.dumps(data, indent=2, allow_nan=False))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]], *, left: int = 1) -> None:
    """Print a blank line and a table. The first `left` columns are text, the rest figures."""
    from rich.table import Table as Drawing

    from issue_sim.reporting.parts import Table

    table = Table(headers, rows, left=left)
    if not table.rows:
        return
    drawing = Drawing(box=None, pad_edge=False, header_style="bold")
    for column, header in enumerate(table.headers):
        on_the_left = column < table.left
        drawing.add_column(
            printable(header), justify="left" if on_the_left else "right", overflow="fold"
        )
    for row in table.rows:
        drawing.add_row(*map(printable, row))
    console = _console()
    with console.capture() as drawn:
        console.print(drawing)
    print("", *map(str.rstrip, drawn.get().splitlines()), sep="\n")


def print_notes(notes: Sequence[str]) -> None:
    """Print the caveats, if there are any."""
    if notes:
        say()
    for note in notes:
        say(f"Note: {note}")


@contextmanager
def progress_bar() -> Iterator[Callable[[str, float], None] | None]:
    """On a terminal, a function that shows a stage and the fraction of it done; else None."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    with Progress(*columns, console=_console(stderr=True), transient=True) as bar:
        # A total that is never reached keeps the clock running from one stage to the next.
        task = bar.add_task("Starting", total=1.001)
        yield lambda stage, done: bar.update(task, description=printable(stage), completed=done)


if TYPE_CHECKING:
    from issue_sim.reporting.outline import Result

_EXTRAS = {"report": ("plotly", "jinja2"), "dask": ("distributed",)}


def require_extra(extra: str, option: str) -> None:
    """Refuse `option` unless the extra that it needs is installed."""
    missing = [module for module in _EXTRAS[extra] if find_spec(module) is None]
    if missing:
        raise InputError(
            f"{option} needs the extra '{extra}' (missing: {', '.join(missing)}): "
            f"in the project's folder, run pip install '.[{extra}]'"
        )


def check_outputs(*outputs: Path | None, inputs: Iterable[Path | None]) -> None:
    """Refuse outputs that cannot be written, or that would replace an input or each other."""
    taken = {_identity(path): "an input" for path in inputs if path}
    for output in filter(None, outputs):
        real = Path(os.path.realpath(output))
        if other := taken.get(_identity(output)):
            raise InputError(f"{output}: this is also {other}; choose another name")
        if output.exists() and not output.is_file():
            raise InputError(f"{output}: this is a folder or a device; name a file")
        if not real.parent.is_dir():
            raise InputError(f"{output}: the folder {real.parent} does not exist")
        if not os.access(real.parent, os.W_OK) or (real.exists() and not os.access(real, os.W_OK)):
            raise InputError(f"{output}: no permission to write here")
        taken[_identity(output)] = "another output"


def _identity(path: Path) -> object:
    """Equal for two names of one file, also where the file system ignores case."""
    try:
        status = path.stat()
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino


@dataclass(frozen=True)
class Output:
    """How a result is shown."""

    html: Annotated[Path | None, Option(metavar="OUT", help="Write a page with pictures.")] = None
    as_json: options.Json = False

    def check(self, *others: Path | None, inputs: Iterable[Path | None]) -> None:
        """Refuse now if the page or the command's `others` could not be written later."""
        if self.html is not None:
            require_extra("report", "--html")
        check_outputs(self.html, *others, inputs=inputs)

    def show(self, result: "Result") -> None:
        """Write the page if one was asked for, and print the result."""
        from issue_sim.reporting.outline import outline
        from issue_sim.reporting.page import write_report

        if self.html is not None:
            write_report(self.html, outline(result))
        if self.as_json:
            print_json(result.to_dict())
            return
        summary = outline(result)
        say(f"{summary.name}: {summary.basis}", style="dim")
        say()
        say(summary.conclusion, style="bold")
        for table in summary.printed_tables():
            print_table(table.headers, table.rows, left=table.left)
        print_notes(summary.notes)
