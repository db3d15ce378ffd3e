"""Seeded cases, which need no Hypothesis: to play at volume, or to write down as JSON."""

import json
import os
from dataclasses import asdict
from random import Random
from typing import Any

from issue_sim.conformance.choices import Chooser
from issue_sim.conformance.lockstep import Lockstep
from issue_sim.conformance.moves import MOVES
from issue_sim.conformance.rules import ANY_ORDER, Rules, claimed
from issue_sim.conformance.shrinking import smallest
from issue_spec.atomic_write import atomic_write

FORMAT = 1


def play_case(lockstep: Lockstep, seed: int, moves: int = 40) -> None:
    """Make up to so many random moves, then finish. The seed and the rules decide them all.

    A case that fails is shrunk, on fresh back ends, and the smallest one is what is raised.
    """
    try:
        _play(lockstep, seed, moves)
    except Exception as found:
        shrunk = smallest(lockstep, found).error
        shrunk.add_note(f"Found with seed {seed}, at step {len(lockstep.transcript)}.")
        raise shrunk from None


def _play(lockstep: Lockstep, seed: int, moves: int) -> None:
    random, judge = Random(seed), lockstep.judge
    chooser = Chooser(random.choice, lockstep.rules)
    weighted = [
        move for move in MOVES.values() if move.allowed(lockstep.rules) for _ in range(move.weight)
    ]
    for port in chooser.ports():
        lockstep.take(port)
    for _ in range(random.randint(1, moves)):
        # Some move is always possible: with no live run, a start.
        while not (move := random.choice(weighted)).targets(judge):
            pass
        lockstep.take(move.step(chooser, judge))
    lockstep.finish()


def write_cases(
    path: str | os.PathLike[str], count: int = 1000, *, rules: Rules = Rules.ALL, seed: int = 0
) -> None:
    """Write a JSON Lines file: a case a line, as steps with the events that each must cause."""
    if count < 1:
        raise ValueError(f"count is 1 or more, not {count}")
    rules = claimed(rules)
    if rules & ANY_ORDER:
        raise ValueError(
            "Rules.SAFETY expects no events in particular, so it has no cases to write"
        )
    lines = [json.dumps(_case(each, rules)) + "\n" for each in range(seed, seed + count)]
    with atomic_write(path) as file:
        file.writelines(lines)


def _case(seed: int, rules: Rules) -> dict[str, Any]:
    with Lockstep(rules=rules) as lockstep:
        play_case(lockstep, seed)
    return {
        "format": FORMAT,
        "seed": seed,
        "rules": [rule.name for rule in rules],
        "steps": [
            {"step": type(step).__name__, **asdict(step), "expect": [e._asdict() for e in events]}
            for step, events in lockstep.transcript
        ],
    }
