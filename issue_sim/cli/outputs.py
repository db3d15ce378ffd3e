"""All that a command prints or writes. Files are checked before the long work starts.

Users' text stays text: no markup, no control characters.
"""

import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from issue_sim.errors import InputError
from issue_sim.formatting import counted, duration, percent, printable

if TYPE_CHECKING:
    from rich.console import Console, JustifyMethod

    from issue_sim.fitting.backtesting import Backtest
    from issue_sim.fitting.modelling import Fit
    from issue_sim.reporting.outline import Reportable

MOST_SHOWN = 50
# Wide enough that nothing is folded when the output goes to a file or a pipe.
_UNFOLDED = 10_000
_EXTRAS = {"report": ("plotly", "jinja2"), "dask": ("distributed",)}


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


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]], left: int = 1) -> None:
    """Print a blank line and a table. The first `left` columns are text, the rest figures."""
    from rich.table import Table as Drawing

    from issue_sim.reporting.parts import Table

    table = Table(headers, rows, left=left)
    if not table.rows:
        return
    drawing = Drawing(box=None, pad_edge=False, header_style="bold")
    for column, header in enumerate(table.headers):
        justify: JustifyMethod = "left" if column < table.left else "right"
        drawing.add_column(printable(header), justify=justify, overflow="fold")
    for row in table.rows:
        drawing.add_row(*map(printable, row))
    console = _console()
    with console.capture() as drawn:
        console.print(drawing)
    print("", *map(str.rstrip, drawn.get().splitlines()), sep="\n")


def _print_notes(notes: Sequence[str]) -> None:
    if notes:
        say()
    for note in notes:
        say(f"Note: {note}")


def say_left_out(count: int) -> None:
    """End a list of so many entries, of which the first `MOST_SHOWN` have been printed."""
    if count > MOST_SHOWN:
        say(f"... and {count - MOST_SHOWN:,} more; --json lists them all.")


def print_result(result: "Reportable") -> None:
    """Print what the planner found."""
    from issue_sim.reporting.outline import outline

    report = outline(result)
    say(f"{report.name}: {report.basis}", style="dim")
    say()
    say(report.conclusion, style="bold")
    for table in report.printed_tables():
        print_table(table.headers, table.rows, table.left)
    _print_notes(report.notes)


def print_fit(fit: "Fit", output: Path) -> None:
    """Print the model's figures beside the record's, and beside the replay's."""
    say(f"Wrote {output}, a model of {counted(fit.runs, 'recorded run')}.", style="bold")
    rows = [
        [
            *(each.workload, f"{each.runs:,}", f"{each.gave_up:,} more" if each.gave_up else ""),
            *map(duration, (each.recorded_mean, each.simulated_mean)),
            "" if each.gave_up else f"{each.error:+.1%}",
            *map(duration, (each.recorded_p95, each.simulated_p95)),
            *map(percent, (each.recorded_succeeded, each.simulated_succeeded)),
        ]
        for each in fit.agreement
    ]
    figures = ["mean", "model", "error", "p95", "model", "succeeded", "model"]
    print_table(["workload", "runs", "gave up", *figures], rows)
    rows = []
    for each in fit.checks:
        bounded = ", ".join(f"{port}={slots:,}" for port, slots in each.slots.items() if slots)
        sizes = (bounded or "unbounded") + (" (recorded)" if each.as_recorded else "")
        times = each.replay_mean, each.model_mean, each.replay_p95, each.model_p95
        rows.append([sizes, *map(duration, times), each.verdict])
    print_table(["slots", "replay mean", "model", "replay p95", "model", "verdict"], rows)
    _print_notes(fit.notes)


def print_backtest(result: "Backtest") -> None:
    """Print each run's prediction beside its record and its plain replay."""
    say(
        f"Over {counted(len(result.runs), 'run')}, the median error is {result.median_error:.1%}."
        f" Replaying the task times alone gives {result.replay_median_error:.1%}.",
        style="bold",
    )
    say(result.scope)
    rows = [
        [
            *(run.name, duration(run.recorded), duration(run.predicted), f"{run.error:+.1%}"),
            *(duration(run.replay), f"{run.replay_error:+.1%}", ", ".join(run.outside)),
        ]
        for run in result.runs[:MOST_SHOWN]
    ]
    print_table(["run", "recorded", "predicted", "error", "replay", "error", "out of range"], rows)
    say_left_out(len(result.runs))
    _print_notes(result.notes)


@contextmanager
def progress_bar() -> Iterator[Callable[[str, float], None]]:
    """A function that shows, on a terminal, a stage and the fraction of it done."""
    if not sys.stderr.isatty():
        yield lambda stage, done: None
        return
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    with Progress(*columns, console=_console(stderr=True), transient=True) as bar:
        # A total that is never reached keeps the clock running from one stage to the next.
        task = bar.add_task("Starting", total=1.001)
        yield lambda stage, done: bar.update(task, description=printable(stage), completed=done)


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
