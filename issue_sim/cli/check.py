"""`issue-sim check` and `conform`: whether traces, and our back ends, follow the rules."""

import warnings
from collections import Counter, defaultdict
from traceback import format_exception_only
from typing import TYPE_CHECKING, Annotated, NamedTuple

from typer import Exit, Option

import issue_spec
from issue_sim.backends import NEVER, collected_rarely
from issue_sim.cli import FAILED
from issue_sim.cli.options import Json, Traces
from issue_sim.cli.outputs import MOST_SHOWN, print_json, progress_bar, say, say_left_out, warn
from issue_sim.formatting import counted
from issue_spec.limits import NS_PER_SECOND

if TYPE_CHECKING:
    from issue_sim.inputs.traces import Recording


class _Checked(NamedTuple):
    found: list[tuple["Recording", "issue_spec.Violation"]]
    complete: bool


_COMPLETE = (
    "Whether the files hold every run that shared their ports."
    " Default: complete if simulated, partial if recorded on a real clock."
)
_ONE_CLOCK = (
    "Each simulated file has one clock."
    " Default: runs that clash are judged apart where time starts again between them."
)


def check(
    files: Traces,
    complete: Annotated[
        bool | None, Option("--complete/--partial", help=_COMPLETE, show_default=False)
    ] = None,
    one_clock: Annotated[bool, Option("--one-clock", help=_ONE_CLOCK)] = False,
    as_json: Json = False,
) -> None:
    """Say which scheduling laws recorded runs break. The files are judged together."""
    from issue_sim.inputs.traces import read_recordings

    # All that is read is kept to the end, so looking for cycles would only take time.
    with collected_rarely(NEVER):
        by_clock = defaultdict(list)
        with warnings.catch_warnings(record=True) as torn_lines:
            for each in read_recordings(files):
                by_clock[each.clock].append(each)
        for line in torn_lines:
            warn(str(line.message))
        complete = False if complete is None and torn_lines else complete
        verdicts = [_check_clock(together, complete, one_clock) for together in by_clock.values()]
    found = [finding for verdict in verdicts for finding in verdict.found]
    whole = _Checked(found, all(verdict.complete for verdict in verdicts))
    (_print_as_json if as_json else _print)(whole, sum(map(len, by_clock.values())))
    if found:
        raise Exit(FAILED)


def _check_clock(together: list["Recording"], complete: bool | None, one_clock: bool) -> _Checked:
    """Check runs that claim one clock. If they break fewer laws when split up, check the parts."""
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


def _check(parts: list[list["Recording"]], complete: bool) -> _Checked:
    found = [
        (part[violation.run], violation)
        for part in parts
        for violation in issue_spec.check_traces((each.trace for each in part), complete=complete)
    ]
    return _Checked(found, complete)


def _print_as_json(verdict: _Checked, runs: int) -> None:
    violations = [
        {"rule": each.rule, "op": each.op, "time": each.at_ns / NS_PER_SECOND}
        | {"message": each.message, "file": str(source.file), "run": source.number}
        for source, each in verdict.found
    ]
    print_json({"runs": runs, "complete": verdict.complete, "violations": violations})


def _print(verdict: _Checked, runs: int) -> None:
    for source, violation in verdict.found[:MOST_SHOWN]:
        say(f"{source.file}, run {source.number}: {violation}")
    say_left_out(len(verdict.found))
    violations = counted(len(verdict.found), "violation") if verdict.found else "No violations"
    say(f"{violations} in {counted(runs, 'run')}.", style="bold")
    if not verdict.complete:
        say(
            "Slots left free were not looked for, as other runs may have held them. "
            "If none is missing, add --complete."
        )


def conform(
    cases: Annotated[int, Option(min=1, metavar="N", help="How many cases to play.")] = 500,
    seed: Annotated[int, Option(min=0, metavar="S", help="The first case's seed.")] = 0,
    as_json: Json = False,
) -> None:
    """Check the runtime and the simulator against a reference model, on random cases."""
    from issue_sim.conformance.campaign import COUNTED_RULES, rules_reached

    met, divergence = Counter[str](), None
    with progress_bar() as progress:
        for played in range(1, cases + 1):
            progress(f"Case {played:,} of {cases:,}", played / cases)
            try:
                met.update(rules_reached(last := seed + played - 1))
            except Exception as error:  # A back end that raises has broken the rules too.
                divergence = {"seed": last, "message": "".join(format_exception_only(error))}
                break
    reached = {rule: met[rule] for rule in COUNTED_RULES if met[rule]}
    missed = [rule for rule in COUNTED_RULES if not met[rule]]
    if as_json:
        figures = {"cases": played, "seed": seed, "reached": reached, "not_reached": missed}
        print_json(figures | {"divergence": divergence})
    elif divergence:
        say(f"Case {played:,} diverged. It is shrunk here as far as it will go.", style="bold")
        for line in str(divergence["message"]).splitlines():
            say(line)
        say(f"Repeat it with: issue-sim conform --seed {last} --cases 1")
    else:
        count = counted(played, "case")
        say(f"The runtime, the simulator and the reference model agree on {count}.", style="bold")
        count = f"{len(reached)} of the {len(COUNTED_RULES)}"
        say(f"Reached {count} rules of docs/spec.md that it counts: {', '.join(reached)}.")
        if missed:
            say(f"Not reached: {', '.join(missed)}. More --cases reach more.")
    if divergence:
        raise Exit(FAILED)
