"""Rule L8, as transcripts."""

from issue_spec.trace import Cause
from tests.spec.desk import Desk


def strict(items, **terms):
    return {"fan_out": "strict", "items": items, **terms}


def tolerant(items, **terms):
    return {"fan_out": "tolerant", "items": items, **terms}


def test_l8_children_take_their_fan_outs_place_and_it_needs_no_slot():
    desk = Desk(p=1).add("a f@p(a) b@p(a) c(f)", window=1, f=strict(2))
    desk.follow("""
        1 start       | issue a
        2 finish a    | issue f[0]
        3 finish f[0] | issue f[1]
        4 finish f[1] | f retired, issue b
        5 finish b    | issue c
        6 finish c    | run succeeded
    """)
    ops = desk.traces[0].ops
    assert list(ops) == ["a", "f[0]", "f[1]", "f", "b", "c"]
    assert (ops["f"].deps, ops["f"].ready_ns, ops["f"].attempts) == (("a", "f[0]", "f[1]"), 3, ())
    assert (ops["f[1]"].parent, ops["f[1]"].index, ops["f[1]"].deps) == ("f", 1, ("a",))
    assert desk.runs["run"].owner.asked == ["list f", "gather f"]


def test_l8_empty_fan_outs_cascade_before_anything_is_admitted():
    desk = Desk().add("f g(f) a(g) h b", f=strict(0), g=strict(0), h=strict(1))
    desk.follow("0 start | f retired, g retired, issue a, issue h[0], issue b")


def test_i5_a_listing_that_raises_faults_the_fan_out():
    desk = Desk().add("f g", on_fault="halt", f=strict(None), g=strict(1))
    desk.follow("0 start | f faulted, g squashed, run failed")
    assert desk.runs["run"].refusals == {0: (None, None)}


def test_a_childs_fault_squashes_a_strict_fan_out_and_its_siblings_go_on():
    desk = Desk(p=1).add("f@p a(f)", f=strict(2))
    desk.follow("""
        0 start       | issue f[0]
        1 fail f[0]   | f[0] faulted, f squashed, a squashed, issue f[1]
        2 finish f[1] | run failed
    """)
    assert desk.traces[0].ops["a"].cause == Cause("upstream", "f[0]")


def test_l8_a_tolerated_child_is_undone_and_halts_nothing():
    Desk().add("f a(f)", on_fault="halt", f=tolerant(2)).follow("""
        0 start       | issue f[0], issue f[1]
        1 finish f[1] |
        1 effect f[0] | f[0]#0
        2 fail f[0]   | compensate f[0]#0
        3 done f[0]#0 | f[0] faulted, f retired, issue a
        4 finish a    | run succeeded
    """)


def test_a_tolerated_childs_claim_may_be_too_large():
    desk = Desk(p=1).add("f@p a(f)", f=tolerant(1, slots=2))
    desk.follow("0 start | f[0] faulted, f retired, issue a")


def test_an_abort_squashes_a_fan_out_while_its_children_run():
    Desk(p=1).add("f@p a@p", f=strict(2)).follow("""
        0 start       | issue f[0]
        1 abort       | f[1] squashed, f squashed, a squashed
        2 finish f[0] | run aborted
    """)


def test_children_commit_and_fail_in_their_fan_outs_place():
    desk = Desk().add("f a", f=strict(1))
    desk.play("0 start, 1 effect a, 1 fail a, 2 effect f[0]")
    desk.follow("""
        2 fail f[0]   | f[0] faulted, f squashed, compensate a#0
        3 done a#0    | compensate f[0]#0
        4 done f[0]#0 | run failed
    """)
    assert desk.traces[0].primary == "f[0]"


def test_fanning_out_leaves_the_graph_fit_for_other_runs():
    desk = Desk().add("f", f=strict(2))
    desk.play("0 start")
    graph = desk.runs["run"].graph
    assert (len(graph.terms), graph.dependents, graph.dep_counts) == (1, [()], [0])
