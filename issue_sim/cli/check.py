"""`issue-sim check` and `conform`: whether traces, and our back ends, follow the rules."""

import warnings
from collections import Counter, defaultdict
from pathlib import Path
from textwrap import fill
from traceback import format_exception_only
from typing import TYPE_CHECKING, Annotated, NamedTuple

from typer import Argument, Exit, Option

import issue_spec
from issue_sim.backends import NEVER, collected_rarely
from issue_sim.cli.options import Json
from issue_sim.cli.outputs import print_json, progress_bar, say, warn
from issue_spec.limits import NS_PER_SECOND

if TYPE_CHECKING:
    from issue_sim.inputs.traces import Recording
    from issue_spec import Violation

BROKEN_RULE = 1
MOST_SHOWN = 50

Findings = list[tuple["Recording", "Violation"]]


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
    one_clock: Annotated[
        bool,
        Option(
            "--one-clock",
            help="Each simulated file has one clock. "
            "Default: runs that clash are judged apart where time starts again between them.",
        ),
    ] = False,
    as_json: Json = False,
) -> None:
    """Say which scheduling laws recorded runs break."""
    # All that is read is kept to the end, so looking for cycles would only take time.
    with collected_rarely(NEVER):
        _run(files, complete, one_clock, as_json)


def _run(files: list[Path], complete: bool | None, one_clock: bool, as_json: bool) -> None:
    from issue_sim.inputs.traces import read_recordings

    with warnings.catch_warnings(record=True) as torn_lines:
        traces = list(read_recordings(files))
    for line in torn_lines:
        warn(str(line.message))
    if complete is None and torn_lines:
        complete = False
    by_clock = defaultdict(list)
    for each in traces:
        by_clock[each.clock].append(each)
    verdicts = [_judge(together, complete, one_clock) for together in by_clock.values()]
    found = [finding for verdict in verdicts for finding in verdict.found]
    complete = all(verdict.complete for verdict in verdicts)
    if as_json:
        violations = [_to_dict(*each) for each in found]
        print_json({"runs": len(traces), "complete": complete, "violations": violations})
    else:
        _print(found, len(traces), complete)
    if found:
        raise Exit(BROKEN_RULE)


class _Verdict(NamedTuple):
    found: Findings
    complete: bool


def _judge(together: list["Recording"], complete: bool | None, one_clock: bool) -> _Verdict:
    """Runs are taken to share a clock unless they clash, and clash less when taken apart."""
    from issue_sim.inputs.traces import split_where_time_restarts

    virtual = together[0].trace.clock == "virtual"
    whole = _check([together], virtual if complete is None else complete)
    if one_clock or not virtual or not whole.found:
        return whole
    parts = split_where_time_restarts(together)
    apart = _check(parts, complete=False)
    if len(apart.found) >= len(_check([together], complete=False).found):
        return whole
    warn(
        f"{together[0].file}: its runs clash, and time starts again at run {parts[1][0].number}. "
        f"It is taken to hold several virtual clocks, and judged in {len(parts)} parts. "
        "If it holds one, add --one-clock."
    )
    strict = apart if complete is False else _check(parts, complete=True)
    # A clock that was cut in two shows waits for runs that are in the other part.
    return strict if complete or strict.found == apart.found else apart


def _check(parts: list[list["Recording"]], complete: bool) -> _Verdict:
    found = [
        (part[violation.run], violation)
        for part in parts
        for violation in issue_spec.check_traces((each.trace for each in part), complete=complete)
    ]
    return _Verdict(found, complete)


def _to_dict(source: "Recording", violation: "Violation") -> dict[str, object]:
    return {
        "rule": violation.rule,
        "op": violation.op,
        "time": violation.at_ns / NS_PER_SECOND,
        "message": violation.message,
        "file": str(source.file),
        "run": source.number,
    }


def _print(found: Findings, runs: int, complete: bool) -> None:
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


def conform(
    cases: Annotated[int, Option(min=1, metavar="N", help="How many cases to play.")] = 500,
    seed: Annotated[
        int, Option(min=0, metavar="S", help="The first case's seed. The others count on from it.")
    ] = 0,
    as_json: Json = False,
) -> None:
    """Check the runtime and the simulator against a reference model, on random cases."""
    from issue_sim.conformance import Divergence
    from issue_sim.conformance.campaign import COUNTED_RULES, rules_reached

    met, played, divergence = Counter[str](), 0, None
    with progress_bar() as progress:
        while played < cases and divergence is None:
            played += 1
            if progress:
                progress(f"Case {played:,} of {cases:,}", played / cases)
            try:
                met.update(rules_reached(seed + played - 1))
            except Divergence as error:
                divergence = "\n".join([str(error), *getattr(error, "__notes__", ())])
            except Exception as error:  # A back end that raises has broken the rules too.
                divergence = "".join(format_exception_only(error)).rstrip()
    last_seed = seed + played - 1
    reached = {rule: met[rule] for rule in COUNTED_RULES if met[rule]}
    missed = [rule for rule in COUNTED_RULES if not met[rule]]
    if as_json:
        found = divergence and {"seed": last_seed, "message": divergence}
        figures = {"cases": played, "seed": seed, "reached": reached, "not_reached": missed}
        print_json(figures | {"divergence": found})
    elif divergence:
        say(f"Case {played:,} diverged. It is shrunk here as far as it will go.", style="bold")
        for line in divergence.splitlines():
            say(line)
        say(f"Repeat it with: issue-sim conform --seed {last_seed} --cases 1")
    else:
        count = "1 case" if played == 1 else f"{played:,} cases"
        say(f"The runtime, the simulator and the reference model agree on {count}.", style="bold")
        counts = f"{len(reached)} of the {len(COUNTED_RULES)}"
        say(f"Reached {counts} rules of docs/spec.md that it counts:")
        for line in fill(", ".join(reached), 80).splitlines():
            say(f"  {line}")
        if missed:
            say(f"Not reached: {', '.join(missed)}. More --cases reach more.")
    if divergence:
        raise Exit(BROKEN_RULE)
