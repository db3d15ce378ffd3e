from collections import Counter
from itertools import islice, pairwise
from pathlib import Path
from statistics import fmean

import pytest
from scipy import stats

from issue_sim import load
from issue_sim.backends.simulator import Simulator, play
from issue_sim.errors import MAX_DURATION_NS, InputError
from issue_sim.model import from_dict
from issue_sim.model.script import Try, as_work

S = 10**9
EVERY_KEY = Path(__file__).parent / "format_1" / "every-key.toml"
ABOUT_A_SECOND = {"dist": "exponential", "mean": 1}


def model_of(runs=1, overhead=0, settings=None, **keys):
    return from_dict(
        {
            "ports": {"p": {"overhead": overhead}},
            "ops": {"a": {"port": "p", "duration": 1, **keys}},
            "arrivals": {"every": 1, "runs": runs},
            **(settings or {}),
        }
    )


def tries(op, count=3):
    return [as_work(op).try_number(attempt) for attempt in range(1, count + 1)]


def drawn(model, *key):
    return [(t.started_ns, t.wall_ns) for t in play(model.script(*key))]


def first_ops(model):
    return [run.ops[0] for run in model.script().runs]


@pytest.mark.parametrize(
    ("written", "truth"),
    [
        ({"dist": "exponential", "mean": 3}, stats.expon(scale=3)),
        ({"dist": "uniform", "min": 1, "max": 5}, stats.uniform(1, 4)),
        ({"dist": "triangular", "min": 1, "mode": 2, "max": 5}, stats.triang(0.25, 1, 4)),
        ({"dist": "lognormal", "p50": 4, "p95": 9}, stats.lognorm(0.493010, scale=4)),
    ],
)
def test_draws_and_means_follow_the_distribution(written, truth):
    model = model_of(5_000, duration=written)
    assert stats.kstest([ns / S for ns in first_ops(model)], truth.cdf).pvalue > 0.01
    assert next(model.ops()).duration.mean / S == pytest.approx(truth.mean(), rel=1e-5)
    if "p95" in written:
        assert truth.ppf(0.95) == pytest.approx(written["p95"], rel=1e-5)


@pytest.mark.parametrize(
    "count", [{"dist": "uniform", "min": 0, "max": 2}, {"dist": "empirical", "samples": [0, 1, 2]}]
)
def test_each_width_is_as_likely_as_the_next(count):
    model = model_of(3_000, count=count)
    widths = Counter(map(len, first_ops(model)))
    assert widths == pytest.approx({0: 1_000, 1: 1_000, 2: 1_000}, rel=0.1)
    assert next(model.ops()).mean_count == 1


def test_poisson_gaps_are_exponential():
    model = model_of(settings={"arrivals": {"rate": "30/min", "runs": 3_000}})
    times = [0, *(arrival for arrival, _ in drawn(model))]
    gaps = [(later - earlier) / S for earlier, later in pairwise(times)]
    assert len(gaps) == 3_000
    assert stats.kstest(gaps, stats.expon(scale=2).cdf).pvalue > 0.01
    assert model.workloads[0].arrivals.per_second == 0.5


@pytest.mark.parametrize(
    "keys",
    [{"rate": 2}, {"rate": 2, "together": 3}, {"every": ABOUT_A_SECOND, "first": 5}],
)
def test_arrival_times_alone_are_those_of_the_runs(keys):
    model = model_of(settings={"arrivals": {**keys, "runs": 600}})
    assert model.arrivals(1, 2, 0)[0].tolist() == [at for at, _ in drawn(model, 1, 2)]


def test_runs_are_played_only_as_their_ends_are_read():
    script = model_of(100).script()
    Simulator(script).next_end()
    assert len(list(script.runs)) > 90


def test_each_attempt_has_its_own_chance_of_failing():
    works = first_ops(model_of(4_000, fails=0.5, retry={"attempts": 3}))
    texts = ("".join("x" if one.fails else "." for one in tries(work)) for work in works)
    patterns = Counter("".join(text.partition(".")[:2]) for text in texts)
    assert patterns == pytest.approx({".": 2_000, "x.": 1_000, "xx.": 500, "xxx": 500}, rel=0.15)


def test_a_retry_after_a_timeout_is_drawn_afresh():
    model = model_of(1_000, duration=ABOUT_A_SECOND, timeout=1, retry={"attempts": 2})
    failed = fmean(trace.status == "failed" for trace in play(model.script()))
    assert failed == pytest.approx(stats.expon.sf(1) ** 2, abs=0.03)


def test_overhead_is_added_to_every_kind_of_op():
    assert first_ops(model_of(overhead=2)) == [3 * S]
    assert first_ops(model_of(overhead=2, count=2)) == [[3 * S, 3 * S]]
    assert first_ops(model_of(overhead=2, fails=True))[0].tries == (Try(3 * S, True),)
    at_random = first_ops(model_of(2_000, overhead=ABOUT_A_SECOND))
    assert min(at_random) >= S
    assert fmean(at_random) == pytest.approx(2 * S, rel=0.05)


def test_a_seed_and_a_replication_fix_the_draws():
    model = load(EVERY_KEY)
    keys = [(0, 0), (0, 1), (1, 0), (-1, 0)]
    assert len({repr(drawn(model, *key)) for key in keys * 2}) == len(keys)


FLAKY = {"port": "p", "duration": ABOUT_A_SECOND, "fails": 0.3, "retry": {"attempts": 3}}


@pytest.mark.parametrize(
    "settings",
    [
        {"ports.p.slots": 1},
        {"arrivals.runs": 9_000},
        {"ops.other.count": 5_000, "arrivals.runs": 40},
        {"ops.other.duration": ABOUT_A_SECOND},
        {"ops.new": FLAKY},
        {"name": "renamed"},
    ],
    ids=str,
)
def test_an_ops_draws_depend_on_nothing_else(settings):
    bare = {"port": "p", "duration": 1}
    wide = {**FLAKY, "count": {"dist": "uniform", "min": 0, "max": 3}}
    ops = {"wide": wide, "other": bare, "bare": bare}
    ports = {"p": {"overhead": ABOUT_A_SECOND}}
    model = from_dict({"ports": ports, "ops": ops, "arrivals": {"rate": 1, "runs": 40}})

    def first_runs(model):
        runs = islice(model.script().runs, 40)
        return [(run.arrival_ns, list(map(tries, run.ops[0])), run.ops[2]) for run in runs]

    assert first_runs(model.with_keys(settings)) == first_runs(model)


def test_copies_and_turns_each_draw_their_own():
    model = model_of(50, duration=ABOUT_A_SECOND, copies=4)
    assert len({ns for run in model.script().runs for ns in run.ops}) == 200
    outer = {"port": "open", "run": "turn", "turns": 20, "fails": 0.5, "retry": {"attempts": 9}}
    workloads = {
        "turn": {"ops": {"a": {"port": "open", "duration": ABOUT_A_SECOND}}},
        "loop": {"ops": {"a": outer}, "arrivals": {"every": 1, "runs": 10}},
    }
    traces = play(from_dict({"workloads": workloads}).script())
    assert len({trace.wall_ns for trace in traces if trace.name == "turn"}) == 200


def test_arrivals_may_outlast_what_64_bits_hold():
    model = model_of(settings={"arrivals": {"every": "36500d", "runs": 10}})
    assert drawn(model)[-1] == (9 * MAX_DURATION_NS, S)


def test_a_faster_op_sees_the_same_draws_though_it_times_out_less():
    keys = {"duration": ABOUT_A_SECOND, "timeout": 1, "retry": {"attempts": 5}, "fails": 0.1}
    model = model_of(200, overhead=0.25, **keys)
    for slow, fast in zip(first_ops(model), first_ops(model.with_faster_op("a", 0.5)), strict=True):
        halved = [round((one.duration_ns - S // 4) / 2) + S // 4 for one in tries(slow)]
        assert [one.duration_ns for one in tries(fast)] == pytest.approx(halved, abs=1)
    assert first_ops(model_of().with_faster_op("a", 0.25)) == [S // 4]
    with pytest.raises(InputError, match="unknown op 'b'"):
        model.with_faster_op("b", 0.5)


@pytest.mark.parametrize(
    "keys",
    [
        {"duration": ABOUT_A_SECOND},
        {"overhead": ABOUT_A_SECOND},
        {"count": {"dist": "exponential", "mean": 5}},
        {"spend": {"tokens": ABOUT_A_SECOND}},
        {"effects": [{"commit": ABOUT_A_SECOND}]},
        {"fails": 0.5},
        {"fails": True, "retry": {"attempts": 2, "backoff": 1, "jitter": 0.5}},
        {"settings": {"abort_at": ABOUT_A_SECOND}},
        {"pauses": True, "settings": {"pause_for": ABOUT_A_SECOND}},
        {"settings": {"arrivals": {"every": ABOUT_A_SECOND, "runs": 9}}},
        {"input_bytes": {"dist": "exponential", "mean": 1e9}, "settings": {"staging_per_gb": 1}},
    ],
    ids=str,
)
def test_anything_random_makes_seeds_differ(keys):
    model = model_of(9, **keys)
    one, other = ([trace.to_dict() for trace in play(model.script(seed))] for seed in (0, 1))
    assert model.is_random
    assert one != other


@pytest.mark.parametrize(
    "keys",
    [
        {"fails": True, "count": 3, "retry": {"attempts": 2}, "effects": [{"commit": 1}]},
        {"duration": {"dist": "triangular", "min": 2, "mode": 2, "max": 2}},
        {"duration": {"dist": "empirical", "samples": [2]}},
    ],
)
def test_fixed_runs_share_one_list(keys):
    model = model_of(2, **keys)
    one, other = model.script().runs
    assert not model.is_random
    assert one.ops is other.ops


def test_runs_are_drawn_only_as_they_are_read():
    script = model_of(10_000_000, duration=ABOUT_A_SECOND).script()
    assert [run.arrival_ns for run in islice(script.runs, 2)] == [0, S]


def test_a_wild_draw_is_cut_off_at_the_limit():
    model = model_of(500, duration={"dist": "lognormal", "p50": "1h", "p95": "30000d"})
    assert max(first_ops(model)) == MAX_DURATION_NS
