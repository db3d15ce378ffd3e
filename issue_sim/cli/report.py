"""`issue-sim report`."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated

from typer import Argument

import issue_sim
from issue_sim.cli import options
from issue_sim.cli.outputs import check_outputs, check_page, write_page
from issue_sim.cli.printing import print_analysis
from issue_sim.cli.terminal import print_json, progress_bar
from issue_spec import Trace


def report(
    files: Annotated[list[Path], Argument(metavar="TRACES...", help="Trace files, JSON Lines.")],
    html: options.Html = None,
    perfetto: options.Perfetto = None,
    as_json: options.Json = False,
) -> None:
    """Analyse recorded runs, as `run` does simulated ones."""
    check_page(html)
    check_outputs(html, perfetto, inputs=files)
    traces: Iterable[Trace] = _read(files)
    if perfetto is not None:
        traces = list(traces)
    analysis = issue_sim.report(traces, name=files[0].stem)
    write_page(html, analysis)
    if perfetto is not None:
        from issue_sim.reporting import write_perfetto

        write_perfetto(perfetto, traces)
    if as_json:
        print_json(analysis.to_dict())
    else:
        print_analysis(analysis)


def _read(files: list[Path]) -> Iterator[Trace]:
    from issue_sim.inputs.traces import on_one_clock, read_recordings

    with progress_bar() as progress:
        for trace, file, number in on_one_clock(read_recordings(files)):
            if progress and file:
                progress(f"Reading {file.name}: {number:,} runs", files.index(file) / len(files))
            yield trace
