"""`issue-sim check`: the laws that a trace file breaks."""

import warnings
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from issue_sim.cli.options import Json
from issue_sim.cli.terminal import print_json, say, warn
from issue_spec import Violation, check_traces
from issue_spec.limits import NS_PER_SECOND

if TYPE_CHECKING:
    from issue_sim.inputs.traces import Recording

BROKEN_LAW = 1
MOST_SHOWN = 50


def check(
    files: Annotated[
        list[Path], Argument(metavar="TRACES...", help="Trace files, which are judged together.")
    ],
    complete: Annotated[
        bool | None,
        Option(
            "--complete/--partial",
            help="Whether they hold every run that shared their ports. "
            "Default: complete if simulated, partial if recorded on a real clock.",
            show_default=False,
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Say which scheduling laws recorded runs break."""
    from issue_sim.inputs.traces import read_recordings

    with warnings.catch_warnings(record=True) as torn_lines:
        traces = list(read_recordings(files))
    for line in torn_lines:
        warn(str(line.message))
    if complete is None and torn_lines:
        complete = False
    found = _judge(traces, complete)
    if complete is None:
        complete = all(each.trace.clock == "virtual" for each in traces)
    if as_json:
        violations = [_to_dict(*each) for each in found]
        print_json({"runs": len(traces), "complete": complete, "violations": violations})
    else:
        _print(found, len(traces), complete)
    if found:
        raise Exit(BROKEN_LAW)


def _judge(
    recordings: list["Recording"], complete: bool | None
) -> list[tuple["Recording", Violation]]:
    """Runs of one file that overfill a port are a finding here, and no sign of a second clock."""
    by_clock = defaultdict(list)
    for each in recordings:
        by_clock[each.clock].append(each)
    return [
        (together[violation.run], violation)
        for together in by_clock.values()
        for violation in check_traces((each.trace for each in together), complete=complete)
    ]


def _to_dict(source: "Recording", violation: Violation) -> dict[str, object]:
    return {
        "rule": violation.rule,
        "op": violation.op,
        "time": violation.at_ns / NS_PER_SECOND,
        "message": violation.message,
        "file": str(source.file),
        "run": source.number,
    }


def _print(found: list[tuple["Recording", Violation]], runs: int, complete: bool) -> None:
    for source, violation in found[:MOST_SHOWN]:
        say(f"{source.file}, run {source.number}: {violation}")
    if len(found) > MOST_SHOWN:
        say(f"... and {len(found) - MOST_SHOWN} more; --json lists them all.")
    violations = f"{len(found) or 'No'} violation{'s' * (len(found) != 1)}"
    say(f"{violations} in {runs} run{'s' * (runs != 1)}.", style="bold")
    if not complete:
        say(
            "Slots left free were not looked for, as other runs may have held them. "
            "If none is missing, add --complete."
        )
