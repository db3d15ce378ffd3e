"""The keys for serving, branches, batches, nested runs and undo, on cases worked by hand."""

import tomllib
from collections import Counter

import pytest

import issue_sim
from issue_sim.backends.simulator import play_runs
from issue_sim.model import from_dict

S = 10**9
PORTS = "ports = { p = { slots = 1 }, q = { slots = 1 }, two = { slots = 2 } }\n"


def model_of(text):
    return from_dict(tomllib.loads(text if "ports" in text else PORTS + text))


def simulated(text):
    return issue_sim.simulate(model_of(text))


def settled(trace):
    return {label: (op.status, op.settled_ns / S) for label, op in trace.ops.items()}


def ends(traces):
    return [(trace.status, (trace.started_ns + trace.wall_ns) / S) for trace in traces]


def test_an_op_holds_all_its_ports():
    [trace] = simulated("""
        ops.both = { port = ["p", "q"], duration = 2 }
        ops.second = { port = "q", duration = 1, after = "first" }
        ops.first = { port = "open", duration = 1 }
    """)
    assert (trace.wall_ns, trace.ops["second"].after) == (3 * S, ("first",))


def test_tenants_have_their_shares_and_their_keys():
    model = model_of("""
        tenants = { big = 3, small = { share = 1, keys = 2 } }
        ops.a = { port = "p", duration = 1 }
        arrivals = { every = 1, runs = 4000 }
    """)
    keys = Counter((run.tenant, run.key) for run in model.script().runs)
    shares = {("big", "big"): 3_000, ("small", "small[0]"): 500, ("small", "small[1]"): 500}
    assert keys == pytest.approx(shares, rel=0.12)


def test_a_flood_sheds_only_itself_and_takes_turns():
    traces = simulated("""
        ports.p = { slots = 1, max_pending = 2 }
        [workloads.flood]
        tenants.flood = 1
        ops.a = { port = "p", duration = 1 }
        arrivals = { at = [0], together = 4 }
        [workloads.quiet]
        ops.a = { port = "p", duration = 1 }
    """)
    assert [end for _, end in ends(traces)] == [1, 3, 4, 0, 2]
    assert traces[3].ops["a"].refusal == "queue_full"


def test_per_key_and_a_reserve_leave_room():
    [trace] = simulated("""
        ports.p = { slots = 4, per_key = 2 }
        ports.q.rates = [{ limit = 4, per = 10, reserve = 0.5 }]
        ops.a = { port = "p", duration = 1, count = 4 }
        ops.b = { port = "q", duration = 1, count = 3, priority = -1 }
    """)
    assert (settled(trace)["a"], settled(trace)["b"]) == (("retired", 2), ("retired", 11))


def test_a_deadline_cancels_work_and_a_wait_limit_faults():
    [trace] = simulated("""
        deadline = 5
        ops.a = { port = "p", duration = 9 }
        ops.b = { port = "p", duration = 1, max_wait = 2 }
        ops.tidy = { port = "p", duration = 1, deps = "a", always = true }
    """)
    assert settled(trace) == {"a": ("faulted", 5), "b": ("faulted", 2), "tidy": ("retired", 6)}
    assert trace.expired


def test_a_fault_cancels_the_rest():
    text = """
        ops.a = { port = "p", duration = 1, fails = true }
        ops.b = { port = "q", duration = 9 }
    """
    assert ends(simulated(f"on_fault = 'cancel'\n{text}")) == [("failed", 1)]


def test_a_suspended_run_is_resumed_only_so_often():
    [trace] = simulated("""
        on_fault = "suspend"
        pause_for = 10
        max_resumes = 2
        ops.a = { port = "p", duration = 1, fails = true }
    """)
    assert (ends([trace]), len(trace.ops["a"].attempts)) == ([("abandoned", 33)], 3)


def test_each_resuming_has_its_own_chance():
    traces = simulated("""
        on_fault = "suspend"
        max_resumes = 1
        ops.a = { port = "open", duration = 1, fails = 0.5 }
        arrivals = { every = 1, runs = 600 }
    """)
    assert sum(trace.status == "abandoned" for trace in traces) == pytest.approx(150, rel=0.2)


def test_a_share_is_skipped_and_a_fallback_stands_in():
    traces = simulated("""
        ops.a = { port = "open", duration = 1, when = 0.25, fails = true, fallback = "b" }
        ops.b = { port = "open", duration = 2 }
        arrivals = { every = 1, runs = 800 }
    """)
    walls = Counter((trace.status, trace.wall_ns / S) for trace in traces)
    assert walls == pytest.approx({("succeeded", 0): 600, ("succeeded", 3): 200}, rel=0.15)


def test_copies_have_a_fallback_each():
    [trace] = simulated("""
        ops.a = { port = "p", copies = 2, duration = 1, fails = true, fallback = "b" }
        ops.b = { port = "q", copies = 2, duration = 2 }
    """)
    assert (trace.ops["a[1]"].fallback, ends([trace])) == ("b[1]", [("succeeded", 5)])


def test_a_batch_takes_longer_the_fuller_it_is():
    traces = simulated("""
        ops.a = { port = "two", duration = 10, batch = { size = 3, max_wait = 5, per_item = 1 } }
        arrivals.at = [0, 1, 2, 3]
    """)
    assert [end for _, end in ends(traces)] == [15, 15, 15, 19]


def test_b5_a_batch_works_for_an_op_that_is_cancelled_just_after_it_has_issued():
    first = '{ size = 2, name = "first" }'
    second = '{ size = 2, max_wait = 99, per_item = 10, name = "second" }'
    model = model_of(f"""
        [workloads.cancelled]
        on_fault = "cancel"
        ops.a = {{ port = "two", duration = 1, batch = {first} }}
        ops.b = {{ port = "two", duration = 1, batch = {first}, fails = true }}
        ops.c = {{ port = "two", duration = 0, batch = {second}, deps = "a" }}
        [workloads.other]
        ops.d = {{ port = "two", duration = 0, batch = {second} }}
    """)
    for play in (issue_sim.simulate, issue_sim.rehearse):
        assert ends(play(model)) == [("failed", 1), ("succeeded", 21)]


@pytest.mark.parametrize(
    ("undo", "end"),
    [
        ("{}", 2 + 30),
        ("{ parallel = true }", 2 + 20),
        ("{ timeout = 4, retry = { attempts = 2, backoff = 1 } }", 2 + 3 * 9),
    ],
)
def test_an_undo_takes_as_long_as_its_policy_says(undo, end):
    traces = simulated(f"""
        undo = {undo}
        ops.make = {{ port = "two", duration = 1, count = 3, undo = 10 }}
        ops.check = {{ port = "open", duration = 0, deps = "make", fails = true }}
    """)
    assert ends(traces) == [("failed", end)]


def test_each_call_of_an_undo_has_its_own_chance():
    traces = simulated("""
        undo.retry.attempts = 2
        ops.make = { port = "open", duration = 1, undo = 1, undo_fails = 0.5 }
        ops.check = { port = "open", duration = 1, fails = true }
        arrivals = { every = 1, runs = 400 }
    """)
    assert sum(not trace.compensated for trace in traces) == pytest.approx(100, rel=0.25)


AGENT = """
    [workloads.session]
    tenants.acme = 1
    ops.loop = { port = "p", run = "turn", turns = 3, duration = 1 }
    [workloads.turn]
    ops.call = { port = "two", duration = 2 }
"""


def test_an_op_runs_a_loop_of_another_workload():
    (outer, session), *turns = play_runs(model_of(AGENT).script()).runs
    assert ends([session]) == [("succeeded", 7)]
    assert [(t.started_ns / S, t.key, t.inside.run, t.inside.label) for _, t in turns] == [
        (start, "acme", session.id, "loop") for start in (1, 3, 5)
    ]
    assert all(run.outer is outer for run, _ in turns)
    assert issue_sim.run(model_of(AGENT), workers=1).wall.mean == 7


def test_the_outer_deadline_ends_the_loop():
    traces = simulated(AGENT.replace("tenants.acme = 1", "deadline = 4"))
    assert ends(traces) == [("aborted", 4), ("succeeded", 3), ("aborted", 4)]


def test_a_failed_turn_fails_the_op_unless_that_is_tolerant():
    failing = AGENT + "ops.end = { port = 'q', duration = 0, fails = true }"
    assert ends(simulated(failing)) == [("failed", 3), ("failed", 3)]
    assert ends(simulated(failing.replace("turns", "tolerant = true, turns")))[0] == (
        "succeeded",
        7,
    )


def test_an_ordered_stream_waits_for_its_oldest_item():
    def starts(ordered):
        model = model_of(f"""
            workloads.slow.ops.a = {{ port = "open", duration = 5 }}
            workloads.quick.ops.a = {{ port = "open", duration = 1 }}
            [workloads.all.ops.a]
            port = "open"
            run = ["slow", "quick", "quick", "quick"]
            window = 2
            ordered = {ordered}
        """)
        return [trace.started_ns / S for trace in issue_sim.simulate(model)[1:]]

    assert (starts("false"), starts("true")) == ([0, 0, 1, 2], [0, 0, 5, 5])


def test_a_rehearsal_on_the_real_clock_keeps_the_limits():
    model = model_of(
        "deadline = 1e5\n" + AGENT.replace("duration = 2", "duration = 2, max_wait = 1e4")
    )
    session, *turns = issue_sim.rehearse(model, speed=1_000)
    assert (session.status, session.deadline_ns) == ("succeeded", 10**5 * S)
    assert [turn.ops["call"].max_wait_ns for turn in turns] == [10**4 * S] * 3


OP = 'port = "p", duration = 1'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('ops.a = { port = ["p", "qq"], duration = 1 }', "ops.a.port: unknown port 'qq'"),
        ("ops.a = { port = [], duration = 1 }", "ops.a.port: expected a list of length >= 1"),
        (f'ops.a = {{ {OP}, fallback = "b" }}', "ops.a: unknown op 'b'"),
        (f'ops.a = {{ {OP}, fallback = "a" }}', "a -> a"),
        (f'ops.a = {{ {OP}, fallback = "b", after = "b" }}\nops.b = {{ {OP} }}', "no op can need"),
        (f"ops.a = {{ {OP}, count = 2, always = true }}", "a fan-out takes no"),
        (f"ops.a = {{ {OP}, undo = 0, batch.size = 2 }}", "batched work cannot have 'undo'"),
        (f"ops.a = {{ {OP}, slots = 2, batch.size = 2 }}", "one slot of one port"),
        (f"ops.a = {{ {OP}, turns = 2 }}", "go with 'run' only"),
        ('ops.a = { port = "p", run = "b" }', "unknown workload 'b'"),
        ('workloads.x.ops.a = { port = "open", run = "x" }', "cannot run inside itself"),
        (AGENT.replace('"two"', '"p"'), "could deadlock"),
        (AGENT + 'on_fault = "suspend"', "cannot pause or suspend"),
        (AGENT.replace("3", "1000000").replace("= 2", "= 2, count = 9"), "the limit is 2,000,000"),
        ("ports.p = { slots = [0, 0], period = 1 }", "never has a slot"),
        ("ports.p.slots = [1, 2]", "say how long a 'period'"),
        ("ports.p.autoscale = { min = 3, max = 2 }", "max (2) is below min (3)"),
        ("ports.p.rates = [{ limit = 1, per = 1, reserve = 1 }]", "< 1.0, not 1"),
        (
            "ports = { p = { slots = [1, 0], period = 2 }, q = { slots = [0, 1], period = 2 } }\n"
            'ops.a = { port = ["p", "q"], duration = 1 }',
            "one in which all have room",
        ),
    ],
)
def test_keys_that_do_not_go_together_are_refused(text, message):
    with pytest.raises(issue_sim.InputError) as caught:
        model_of(text)
    assert message in str(caught.value)


@pytest.mark.parametrize("play", [issue_sim.simulate, issue_sim.rehearse])
@pytest.mark.parametrize(
    ("port", "op", "end"),
    [
        # Three at once from the full bucket, and then one a second.
        ("rates = [{ limit = 60, per = 60, burst = 3 }]", "count = 6", 4),
        ("slots = 1", "count = 6, spend.t = 4, batch = { size = 6, max_spend.t = 9 }", 3),
        ("slots = 6", "count = 6, slots = { dist = 'empirical', samples = [4, 5] }", 6),
        ("cores = 2", "count = 6", 3),
        ("cores = 2, slowdown = { 1 = 2 }", "count = 6", 6),
        ("autoscale = { max = 4, startup = 10, spare = 2 }", "count = 2", 1),
        ("autoscale = { min = 1, max = 1, startup = 10, single_use = true }", "count = 2", 12),
        # Each reserves the whole rate, and gives most of it back.
        ("rates = [{ limit = 9, per = 99, unit = 't' }]", "count = 3, spend.t = 7, spent.t = 1", 3),
    ],
)
def test_each_kind_of_limit_binds_on_both_back_ends(play, port, op, end):
    model = model_of(f"ports.p = {{ {port} }}\nops.a = {{ port = 'p', duration = 1, {op} }}")
    assert ends(play(model)) == [("succeeded", end)]


def test_a_rehearsal_logs_no_failure_that_the_model_asks_for(caplog):
    model = model_of("""
        [workloads.outer]
        deadline = 2
        ops.loop = { port = "open", run = "inner" }
        [workloads.inner]
        undo.timeout = 1
        ops.slow = { port = "p", duration = 1, undo = 5 }
        ops.broken = { port = "q", duration = 1, undo = 0, undo_fails = true }
        ops.cut = { port = "two", duration = 9 }
        ops.refused = { port = "p", duration = 1, max_wait = 0 }
    """)
    assert issue_sim.rehearse(model) == issue_sim.simulate(model)
    assert caplog.records == []
