"""`issue-sim report`."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from issue_sim.cli.outputs import Output
from issue_sim.cli.terminal import progress_bar

if TYPE_CHECKING:
    from issue_sim.inputs.traces import Recording


def report(
    files: Annotated[list[Path], Argument(metavar="TRACES...", help="Trace files, JSON Lines.")],
    output: Output,
    perfetto: Annotated[
        Path | None, Option(metavar="OUT", help="Write Chrome trace events, for Perfetto.")
    ] = None,
) -> None:
    """Analyse recorded runs, as `run` does simulated ones."""
    from issue_sim.planning.recorded import analyse_traces

    output.check(perfetto, inputs=files)
    runs: Iterable[Recording] = _read(files)
    if perfetto is not None:
        runs = list(runs)
    analysis = analyse_traces(runs, files[0].stem)
    if perfetto is not None:
        from issue_sim.reporting import write_perfetto

        write_perfetto(perfetto, (run.trace for run in runs))
    output.show(analysis)


def _read(files: list[Path]) -> Iterator["Recording"]:
    from issue_sim.inputs.clocks import on_one_clock
    from issue_sim.inputs.traces import read_recordings

    with progress_bar() as progress:
        for run in on_one_clock(read_recordings(files)):
            _, file, number = run
            if progress and file:
                progress(f"Reading {file.name}: {number:,} runs", files.index(file) / len(files))
            yield run
