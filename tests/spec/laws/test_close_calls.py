"""What the machine really does, where the laws could most easily raise a false alarm."""

import pytest

from issue_spec import check_traces
from issue_spec.limits import BatchPolicy, RateLimit, RetryPolicy
from issue_spec.machine import Port
from tests.spec.desk import Desk

UP, WIDE, PAIR = {"priority": 1}, {"slots": 2}, {"batch": BatchPolicy("pair", 2, 5)}


def limited(issues, per_ns):
    return Desk(p=Port(None, "p", [RateLimit(issues, per_ns)]))


def rated(slots=None):
    return Desk(p=Port(slots, "p", [RateLimit(1, 10, "tokens")]))


def tokens(amount):
    return {"spend": {"tokens": amount}}


HONEST = {
    "a higher priority joins later": lambda: (
        Desk(p=1).add("a@p b@p c@p(a)", c=UP),
        "0 start, 1 finish a, 2 finish c, 3 finish b",
    ),
    "the window reorders ops that became ready at one instant": lambda: (
        Desk().add("a b late(b) early(a) z", window=2, late=UP, early=UP),
        "0 start, 1 finish a, 1 finish b, 2 finish late, 2 finish early, 2 finish z",
    ),
    "a narrow op waits behind a wide one": lambda: (
        Desk(p=2).add("a@p b@p c@p x d@p(x)", b=WIDE),
        "0 start, 1 finish x, 2 finish a, 3 finish b, 4 finish c, 4 finish d",
    ),
    "a cheap op waits behind a dear one": lambda: (
        rated().add("a@p b@p c@p x d@p(x)", a=tokens(0.5), b=tokens(0.75), c=tokens(0.25)),
        "0 start, 1 finish x, 2 finish a, 10 wake p, 11 finish b, 11 finish c, 11 finish d",
    ),
    "a charge rises just before a slot is freed": lambda: (
        rated(1).add("a@p b@p", a=tokens(0.5), b=tokens(0.5)),
        "0 start, 2 spent a 1 tokens, 2 finish a, 10 wake p, 11 finish b",
    ),
    "a charge rises just after an issue": lambda: (
        rated().add("a@p x b@p(x)", a=tokens(0.5), b=tokens(0.5)),
        "0 start, 2 finish x, 2 spent a 0.75 tokens, 3 finish a, 3 finish b",
    ),
    "a charge falls just after an op has joined": lambda: (
        rated().add("a@p x b@p(x) c(x)", a=tokens(1), b=tokens(1)),
        "0 start, 2 finish x, 2 spent a 0 tokens, 3 finish a, 3 finish b, 3 finish c",
    ),
    "a port grows just after an op has joined": lambda: (
        Desk(p=1).add("a@p x b@p(x) c(x)"),
        "0 start, 2 finish x, 2 resize p 2, 3 finish a, 3 finish b, 3 finish c",
    ),
    "a port is large for part of an instant": lambda: (
        Desk(p=1).add("a@p b@p"),
        "0 start, 2 resize p 3, 2 resize p 1, 2 hold p 1, 3 finish a, 3 finish b",
    ),
    "two deps fault": lambda: (Desk().add("a z c(a z)"), "0 start, 1 fail z, 2 fail a"),
    "a run is abandoned as it is suspended": lambda: (
        Desk().add("a b(a)"),
        "0 start, 1 pause a, 1 abandon",
    ),
    "an abort comes as an undo ends": lambda: (
        Desk().add("a", a={"retry": RetryPolicy(2)}),
        "0 start, 1 effect a, 2 fail a, 3 abort, 3 done a#0",
    ),
    "a backoff keeps its place in the window past a late timer": lambda: (
        Desk("real").add("a b", window=1, a={"retry": RetryPolicy(2, 2)}),
        "0 start, 1 fail a, 9 wake a, 10 finish a, 11 finish b",
    ),
    "an abort comes as a call begins": lambda: (
        Desk().add("a"),
        "0 start, 0 effect a, 0 finish a, 0 abort, 1 done a#0, 2 done a#0",
    ),
    "a run's only op is refused": lambda: (
        Desk(p=1).add("a@p b", on_fault="halt", a=WIDE),
        "0 start",
    ),
    "labels run against the ordinals": lambda: (
        Desk().add("z a", on_fault="halt"),
        "0 start, 1 pause a, 2 pause z",
    ),
    "a refusal makes an `always` op ready ahead of one that was ready before": lambda: (
        Desk(p=1).add("wide@p tidy@p(wide) other", wide=WIDE, tidy={"always": True}),
        "0 start, 1 finish tidy, 1 finish other",
    ),
    "the head is a wide op of another key": lambda: (
        Desk(p=2).add("a@p b@p c@p d@p", key="x").add("wide@p", "W", key="y", wide=WIDE),
        "0 start, 1 start W, 2 finish a, 3 finish b, 4 finish wide, 5 finish c, 6 finish d",
    ),
    "the head is a dear op of another key": lambda: (
        rated()
        .add("a@p b@p", key="x", a=tokens(0.5), b=tokens(0.75))
        .add("c@p", "C", key="y", c=tokens(0.25)),
        "0 start, 0 start C, 1 finish a, 10 wake p, 11 finish b, 11 finish c",
    ),
    "a group waits for a rate that each of its ops would fit": lambda: (
        rated().add("z@p a@p b@p", z=tokens(0.5), a=PAIR | tokens(0.4), b=PAIR | tokens(0.4)),
        "0 start, 1 finish z, 10 wake p, 11 finish a, 11 finish b",
    ),
    "each op of a group corrects its charge": lambda: (
        rated()
        .add("a@p", "A", a=PAIR | tokens(0.5))
        .add("b@p", "B", b=PAIR | tokens(0.5))
        .add("c@p", c=tokens(0.9)),
        "0 start A, 0 start B, 1 spent b 0.4 tokens, 1 spent a 0.1 tokens, 2 start, 2 finish a,"
        "2 finish b, 3 finish c",
    ),
    "an op issues in the instant in which the rates change": lambda: (
        limited(5, 10).add("a@p b@p(a)"),
        "0 start, 2 finish a, 2 rates p 1/10, 3 finish b",
    ),
    "a new rate follows issues that none counted": lambda: (
        Desk(p=9).add("y a@p(y) z b@p(z)"),
        "0 start, 1 finish y, 1 rates p 1/10, 2 finish z, 3 finish a, 3 finish b",
    ),
    "rates are dropped and set again in a suspension": lambda: (
        limited(1, 50).add("a@p z(a) b@p(z)"),
        "5 start, 6 pause a, 7 rates p, 8 rates p 1/60, 9 resume, 10 finish z, 11 finish b",
    ),
    "rates are dropped and set again in one instant": lambda: (
        limited(1, 10).add("a@p z b@p(z)"),
        "0 start, 1 rates p, 1 rates p 1/10, 1 rates p 1/20, 2 finish z, 3 finish a, 3 finish b",
    ),
    "rates are dropped and set again between two runs": lambda: (
        limited(1, 10).add("a@p", "A").add("b@p", "B"),
        "0 start A, 0 finish a, 1 rates p, 1 rates p 1/10, 2 start B, 3 finish b",
    ),
    "rates change while one run is suspended and others come and go": lambda: (
        limited(5, 2).add("a@p b@p(a)").add("c@p", "C").add("d@p", "D"),
        "0 start, 1 pause a, 1 start C, 1 finish c, 3 rates p 2/50, 4 start D, 4 finish d,"
        "5 resume, 6 finish b",
    ),
    "an op waits for what a bucket took over from a slower one": lambda: (
        Desk(p=Port(None, "p", [RateLimit(1, 100, "tokens", burst=10)])).add(
            "a@p x b@p(x)", a=tokens(10), b=tokens(8)
        ),
        "0 start, 20 rates p 1/1/tokens:10, 21 finish x, 28 wake p, 29 finish a, 29 finish b",
    ),
}


@pytest.mark.parametrize("case", HONEST)
def test_no_law_is_broken_when(case):
    desk, inputs = HONEST[case]()
    traces = desk.play(inputs)
    assert traces[-1].status != "suspended"
    assert check_traces(traces) == check_traces(traces[1:], complete=False) == []
