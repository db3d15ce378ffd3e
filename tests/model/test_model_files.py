import json
import pickle
import tomllib
from pathlib import Path

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from issue_sim import load
from issue_sim.backends.simulator import play
from issue_sim.errors import InputError
from issue_sim.model import PortModel, files, from_dict
from issue_sim.model.distributions import Empirical, Exponential, Lognormal, Triangular, Uniform
from issue_sim.model.schema import json_schema
from issue_spec.limits import RateLimit, RetryPolicy, Terms
from tests.planning.models import op
from tests.shared_data import ROOT

S, MS = 10**9, 10**6
SAMPLES = Path(__file__).parent / "format_1"
EVERY_KEY = (SAMPLES / "every-key.toml").read_text()
ONE_OP = '[ops.a]\nport = "open"\nduration = 1\n'


def with_op(**keys):
    return {"ops": {"a": op(**keys)}}


def refusal(read, *arguments):
    with pytest.raises(InputError) as caught:
        read(*arguments)
    return caught.value


def test_every_key_of_format_1_keeps_its_meaning():
    model = load(SAMPLES / "every-key.toml")
    [each] = model.workloads
    run = each.workload
    assert (run.name, run.on_fault, run.window) == ("every key", "halt", 32)
    settings, arrivals = each.settings, each.arrivals
    assert (settings.abort_at.value, settings.pause_for.value) == (1200 * S, 7200 * S)
    assert (run.on_pause, arrivals.runs, arrivals.warmup) == ("abandon", 20, 2)
    assert (arrivals.gap.value, arrivals.poisson) == (Exponential(90 * S), True)
    rates = (RateLimit(500, 60 * S), RateLimit(200_000, 60 * S, "tokens"))
    assert model.ports["llm"] == PortModel(8, 0.4, 3 * MS, rates, recorded_slots=(4, 16))
    staging, split, extract, publish = each.ops
    assert (staging.label, staging.port) == ("split (staging)", "staging")
    assert staging.mean_duration_ns == 5 * S
    assert (split.deps, split.duration.value) == (("split (staging)",), 2500 * MS)
    assert (extract.port, extract.deps, extract.fails) == ("llm", ("split",), 0.02)
    assert extract.terms == Terms(-1, 2, True, 30 * S, RetryPolicy(3, S, 3, 2 * S, 0.5), "tolerant")
    assert extract.duration.value == Lognormal(4 * S, 9 * S)
    assert extract.count.value == Empirical((30, 50))
    assert extract.spend["tokens"].value == Uniform(1000, 1400)
    assert (publish.duration.value, publish.pauses) == (Triangular(S, 2 * S, 90 * S), True)
    assert [
        (each.prepare.value, each.commit.value, each.compensate.value, each.fails)
        for each in publish.effects
    ] == [(20 * MS, Exponential(5 * MS), 6 * MS, None), (0, 0, 0, "commit")]


def test_workloads_of_format_1_share_their_ports():
    traces = play(load(SAMPLES / "workloads.json").script())
    assert [(t.name, t.started_ns // S, t.wall_ns // S, t.on_fault, t.status) for t in traces] == [
        ("web", 0, 2, "halt", "succeeded"),
        ("batch", 0, 6, "squash", "failed"),
        ("web", 5, 3, "halt", "succeeded"),
        ("web", 10, 2, "halt", "succeeded"),
        ("batch", 60, 4, "squash", "failed"),
    ]


def test_json_and_a_pickle_play_as_the_toml_does(tmp_path):
    (tmp_path / "same.json").write_text(json.dumps(tomllib.loads(EVERY_KEY)))
    model = load(SAMPLES / "every-key.toml")
    for other in (load(tmp_path / "same.json"), pickle.loads(pickle.dumps(model))):
        assert [t.to_dict() for t in play(other.script())] == [
            t.to_dict() for t in play(model.script())
        ]


def test_the_published_schema_is_the_one_that_the_loader_uses():
    published = json.loads((ROOT / "docs" / "model.schema.json").read_text())
    advice = "write issue_sim.model.schema.json_schema() to that file"
    assert published == json.loads(json_schema()), advice


def test_the_schema_takes_good_models_and_finds_slips():
    validator = jsonschema.Draft202012Validator(json.loads(json_schema()))
    validator.validate(json.loads((SAMPLES / "workloads.json").read_text()))
    for path in [SAMPLES / "every-key.toml", *(ROOT / "models").glob("*.toml")]:
        validator.validate(tomllib.loads(path.read_text(encoding="utf-8")))
    for slip in (with_op(durration=1), with_op(duration=-1), with_op(fails=2), with_op(count=1.5)):
        assert not validator.is_valid(slip)


def dist(name, **parameters):
    return {"dist": name, **parameters}


BAD_MODELS = [
    ([], None, "expected a table, not a list"),
    ({}, "ops", "there are no ops"),
    ({"format": 2, "novel": 1}, "format", "reads format 1, not 2"),
    ({"windw": 1}, "windw", "did you mean 'window'?"),
    ({"on_fault": "Halt"}, "on_fault", "did you mean 'halt'?"),
    ({"ops": {"a b": {"duration": 1}}}, "ops.'a b'", "the key 'port' is missing"),
    ({"ops": {"": op()}}, "ops.''", "text of length >= 1"),
    ({"ops": [op()]}, "ops", "expected a table, not a list"),
    (with_op(durration=1), "ops.a.durration", "did you mean 'duration'?"),
    (with_op(retry={"atempts": 2}), "ops.a.retry.atempts", "did you mean 'attempts'?"),
    (with_op(effects=[{}, {"comit": 1}]), "ops.a.effects[1].comit", "did you mean 'commit'?"),
    (with_op(effects=[{"commit": "1x"}]), "ops.a.effects[0].commit", "unknown unit 'x'"),
    (with_op(effects=[{}] * 1001), "ops.a.effects", "length <= 1000"),
    (with_op(port="opne"), "ops.a.port", "did you mean 'open'?"),
    (with_op(duration=-1), "ops.a.duration", "negative"),
    (with_op(duration=float("nan")), "ops.a.duration", "NaN"),
    (with_op(duration=True), "ops.a.duration", "text such as '1h30m', not true"),
    (with_op(duration={"mean": 1}), "ops.a.duration", "the key 'dist' is missing"),
    (with_op(duration=dist("lognorml")), "ops.a.duration.dist", "did you mean 'lognormal'?"),
    (with_op(duration=dist("lognormal", p50=1, p99=2)), "ops.a.duration.p99", "unknown key"),
    (
        with_op(duration=dist("lognormal", p50="9s", p95="4s")),
        "ops.a.duration",
        "p95 ('4s') is below p50 ('9s')",
    ),
    (with_op(duration=dist("lognormal", p50=0, p95=1)), "ops.a.duration", "above zero"),
    (with_op(duration=dist("triangular", min=1, mode=5, max=3)), "ops.a.duration", "below mode"),
    (with_op(duration=dist("empirical", samples=[])), "ops.a.duration.samples", "length >= 1"),
    (with_op(duration=dist("empirical", samples=[1, -1])), "ops.a.duration.samples[1]", "negative"),
    (with_op(timeout=0), "ops.a.timeout", "longer than zero"),
    (with_op(fails=5), "ops.a.fails", "<= 1.0, not 5"),
    (with_op(slots=0), "ops.a.slots", "a whole number >= 1"),
    (with_op(tolerant=True), "ops.a.tolerant", "add a count"),
    (with_op(count=10**12), "ops.a.count", "<= 1000000"),
    (with_op(count=dist("uniform", min=1, max=1e9)), "ops.a.count.max", "up to 1,000,000"),
    (with_op(count=dist("exponential", mean="5s")), "ops.a.count.mean", "expected a number"),
    (with_op(spend={"tokens": -1}), "ops.a.spend.tokens", ">= 0"),
    ({"ops": {name: op(count=10**6) for name in "abc"}}, "ops", "limit is 2,000,000"),
    ({**with_op(count=10**6), "arrivals": {"every": 1}}, "ops", "over all its runs"),
    (with_op(count=10**6, retry={"attempts": 1000}), "ops", "possible attempts"),
    ({"workloads": dict.fromkeys("abc", with_op(count=10**6))}, "workloads", "counting children"),
    ({"ops": {"a": op(deps=["splt"]), "split": op()}}, "ops.a", "did you mean 'split'?"),
    (with_op(deps=["a"]), "ops", "a -> a"),
    (
        {"ops": {"x": op(deps="a"), "a": op(deps="b"), "b": op(deps="c"), "c": op(deps="a")}},
        "ops",
        ": a -> b -> c -> a",
    ),
    ({**with_op(), "ports": {"open": {"slots": 2}}}, "ports.open", "has no bound"),
    (
        {**with_op(), "ports": {"p": {"rates": [{"limit": 0.5, "per": 1}]}}},
        "ports.p.rates[0].limit",
        "lets nothing issue",
    ),
    (
        {
            **with_op(port="p", spend={"token": 1}),
            "ports": {"p": {"rates": [{"limit": 5, "per": 1, "unit": "Tokens"}]}},
        },
        "ops.a.spend",
        "spends 'token', which nothing limits, and omits 'Tokens'",
    ),
    ({**with_op(), "arrivals": {"runs": 5}}, "arrivals", "exactly one of"),
    ({**with_op(), "arrivals": {"rate": 1, "every": 1}}, "arrivals", "exactly one of"),
    ({**with_op(), "arrivals": {"rate": "often"}}, "arrivals.rate", "no rate"),
    ({**with_op(), "arrivals": {"at": [0], "runs": 2}}, "arrivals.runs", "lists only 1"),
    ({**with_op(), "arrivals": {"at": [0], "warmup": 1}}, "arrivals.warmup", "leaves none"),
    ({**with_op(), "workloads": {"w": with_op()}}, "ops", "workloads.NAME.ops"),
    ({"workloads": {"w": with_op(duration="x")}}, "workloads.w.ops.a.duration", "no duration"),
]


@pytest.mark.parametrize(("data", "place", "cause"), BAD_MODELS, ids=[b[2] for b in BAD_MODELS])
def test_a_bad_model_is_refused_with_the_place_and_the_cause(data, place, cause):
    error = refusal(from_dict, data)
    assert error.place == place
    assert cause in error.cause


def leaves(data, path=()):
    yield path
    if isinstance(data, dict | list):
        for key in data if isinstance(data, dict) else range(len(data)):
            yield from leaves(data[key], (*path, key))


ODD_VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=3,
)


@given(st.sampled_from(list(leaves(tomllib.loads(EVERY_KEY)))[1:]), ODD_VALUES)
def test_any_value_anywhere_is_drawn_or_refused_with_a_place(path, value):
    data = table = tomllib.loads(EVERY_KEY)
    for key in path[:-1]:
        table = table[key]
    table[path[-1]] = value
    try:
        model = from_dict(data)
    except InputError as error:
        assert error.place
    else:
        assert next(iter(model.script().runs)).arrival_ns >= 0


BAD_FILES = [
    (
        "m.toml",
        b"[ops.a]\nduration = 5s\n",
        "line 2, column 13: not valid TOML: a value with a unit",
    ),
    ("m.toml", "name\N{NO-BREAK SPACE}= 1".encode(), "near 'name\\xa0= 1'"),
    ("m.toml", b"```toml\n", "remove the code fence"),
    ("m.toml", b"a = [", "end of document"),
    ("m.toml", b"a = " + b"[" * 5_000, "nested too deeply"),
    ("m.toml", b" \n", "the file is empty"),
    ("m.toml", ONE_OP.encode("utf-16"), "--encoding"),
    ("m.toml", ONE_OP.encode("utf-16-le"), "--encoding"),
    ("m.json", b'{"ops": {},\n}', "not valid JSON"),
    ("m.json", b"// why\n{}", "no comments"),
    ("m.json", b'{"ops": {"a": {}, "a": {}}}', "'a' stands twice"),
    ("m.json", b'{"name": "\\ud800"}', "half of a surrogate pair"),
    ("m.json", b"[" * 200_000, "nested too deeply"),
    ("m.json", b"9" * 5_000, "too many digits"),
    ("m.yaml", b"ops:", ".toml"),
    ("m.xlsx", b"PK", "save the sheet as CSV"),
]


@pytest.mark.parametrize(("name", "content", "message"), BAD_FILES, ids=[b[2] for b in BAD_FILES])
def test_a_bad_file_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    error = refusal(load, tmp_path / name)
    assert str(error).startswith(f"{tmp_path / name}: ")
    assert message in str(error)
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


def test_what_cannot_be_read_is_refused(tmp_path, monkeypatch):
    path = tmp_path / "m.toml"
    assert "No such file" in refusal(load, path).cause
    assert "cannot be read" in refusal(load, tmp_path).cause
    path.write_text(ONE_OP)
    assert "unknown encoding" in refusal(lambda: load(path, encoding="runes")).cause
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 10)
    assert "larger than the limit" in refusal(load, path).cause


@pytest.mark.parametrize(
    ("newline", "encoding", "named"),
    [("\r\n", "utf-8-sig", None), ("\r", "utf-8", None), ("\n", "utf-16", "utf-16")],
)
def test_a_file_is_read_as_other_systems_save_it(tmp_path, newline, encoding, named):
    path = tmp_path / "Saved.TOML"
    path.write_text(ONE_OP, encoding=encoding, newline=newline)
    model = load(path, encoding=named)
    assert (model.name, [op.duration.value for op in model.ops()]) == ("Saved", [S])


def test_a_chain_listed_backwards_needs_no_recursion():
    ops = {f"n{n}": op(deps=[f"n{n - 1}"] if n else []) for n in reversed(range(20_000))}
    [trace] = play(from_dict({"ops": ops}).script())
    assert trace.wall_ns == 20_000 * S


def test_input_is_staged_for_one_op_at_a_time():
    ops = {"a": op(input_bytes=2e9), "b": op(input_bytes=1e9), "c": op(), "a (staging)": op()}
    model = from_dict({"staging_per_gb": "10s", "ops": ops})
    [trace] = play(model.script())
    assert [trace.ops[label].issued_ns // S for label in "abc"] == [20, 30, 0]
    assert model.ports["staging"].built_in


@pytest.mark.parametrize(
    ("sizes", "cause"),
    [({"cpus": 1}, "did you mean 'cpu'"), ({"cpu": 0}, "takes 1 to"), ({"open": 1}, "unbounded")],
)
def test_a_bad_size_is_refused(sizes, cause):
    assert cause in refusal(load(SAMPLES / "workloads.json").with_slots, sizes).cause


@pytest.mark.parametrize("parse", [files.parse_toml, files.parse_json])
def test_the_limit_of_nesting_is_ours_and_not_the_interpreters(parse):
    def nested(depth):
        inner = "[" * (depth - 1) + "]" * (depth - 1)
        return f"a = [{inner}]" if parse is files.parse_toml else f"[{inner}]"

    assert parse(nested(64))
    assert "the limit is 64 levels" in refusal(parse, nested(65)).cause


@pytest.mark.parametrize(
    "value", ['"\\"{}"', "'{}'", '"""\n""{}\n"""""', "'''\n'{}\n''''", '1 # "{}']
)
def test_brackets_in_text_and_comments_neither_count_nor_hide_others(value):
    line = f"a = {value.format('[' * 99)}\n"
    assert "a" in files.parse_toml(line)
    assert "nested too deeply" in refusal(files.parse_toml, f"{line}b = {'[' * 99}").cause


@pytest.mark.parametrize("key", ["abort_at", "pause_for", "staging_per_gb"])
def test_a_bad_setting_at_the_top_is_not_blamed_on_a_workload(key):
    assert refusal(from_dict, {key: "soon", "workloads": {"w": with_op()}}).place == key


def test_an_empty_duration_in_a_stored_model_is_no_time():
    [only] = from_dict(with_op(duration="")).ops()
    assert only.duration.value == 0
