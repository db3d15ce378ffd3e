"""Ninja's log and build file, written by hand. The real program is in `test_real_ninja.py`."""

from random import Random

import pytest

import issue_sim
from tests.engines.reading import deps_of, notes_of, order_of, played, records_of, refusal

SECOND = 10**9
RULE = "rule cc\n  command = touch $out\n"


@pytest.fixture
def project(tmp_path):
    """Each build is a list of (output, start, end) in seconds. They begin an hour apart."""

    def write(graph, *builds, version=5, shuffled=0, seed=0):
        lines = []
        for number, build in enumerate(builds):
            for output, start, end, *dated in sorted(build, key=lambda step: step[2]):
                now = 1_700_000_000.5 + 3600 * number + (end if version == 5 else start)
                file_time = round((dated[0] if dated else now) * SECOND)
                lines.append(f"{start * 1000:.0f}\t{end * 1000:.0f}\t{file_time}\t{output}\tabc\n")
        lines[:shuffled] = Random(seed).sample(lines[:shuffled], shuffled)
        (tmp_path / "build.ninja").write_text(RULE + graph)
        (tmp_path / ".ninja_log").write_text(f"# ninja log v{version}\n" + "".join(lines))
        return tmp_path / ".ninja_log"

    return write


def in_turn(*outputs):
    return [(output, n, n + 1) for n, output in enumerate(outputs)]


def steps(*outputs):
    return "".join(f"build {output}: cc\n" for output in outputs)


def test_every_kind_of_dep_counts_but_a_validation(project, tmp_path):
    (tmp_path / "vars.ninja").write_text("gen = made\n")
    (tmp_path / "empty.ninja").write_text("")
    (tmp_path / "sub.ninja").write_text("gen = other\nbuild $gen/x: cc made/a.h\n")
    graph = (
        "include vars.ninja\ninclude empty.ninja\nsubninja sub.ninja\n"
        "# A comment does not go on $\n"
        "build ${gen}/a.h $gen/a.c | $gen/a.log: cc\n"
        "build headers: phony || ./made/../made/a.h\n"
        "build my$ file$:1$$: cc $\n    source.c | made/a.log\n"
        "build $name: cc || headers |@ check\n  # a comment\n  name = b.o\n"
        "build check: cc b.o\n"
        "default check\n"
    )
    outputs = [(name, 0, 1) for name in ("made/a.h", "made/a.c", "made/a.log")]
    later = [("my file:1$", 1, 2), ("b.o", 1, 2), ("other/x", 1, 2), ("check", 2, 3)]
    [run] = records_of(project(graph, outputs + later)).runs
    assert deps_of(run) == {
        "made/a.h": set(),
        **{name: {"made/a.h"} for name in ("my file:1$", "b.o", "other/x")},
        "check": {"b.o"},
    }
    assert run.wall == 3 * SECOND


def test_deps_pass_through_steps_that_were_up_to_date(project):
    log = project("build a: cc\nbuild b: cc || a\nbuild c: cc b\n", in_turn("a", "c"))
    assert deps_of(records_of(log).runs[0]) == {"a": set(), "c": {"a"}}


def test_a_wide_phony_target_does_not_multiply_deps(project):
    headers, objects = [f"h{n}" for n in range(400)], [f"o{n}" for n in range(400)]
    graph = steps(*headers) + f"build all: phony || {' '.join(headers)}\n"
    graph += "".join(f"build {name}: cc || all\n" for name in objects)
    log = project(graph, [(h, 0, 1) for h in headers] + [(o, 1, 2) for o in objects])
    assert sum(map(len, deps_of(records_of(log).runs[0]).values())) == 800
    assert played(log, jobs=None)[0].wall_ns == 2 * SECOND


def test_dyndep_files_add_their_deps(project, tmp_path):
    graph = "build a.o: cc || dd\n  dyndep = dd\nbuild b.o: cc || dd\n  dyndep = dd\n"
    log = project(graph, [("b.o", 0, 1), ("b.mod", 0, 1), ("a.o", 1, 2)])
    assert "Missing dyndep files" in notes_of(log)
    dyndeps = "ninja_dyndep_version = 1\nbuild b.o | b.mod: dyndep\nbuild a.o: dyndep | b.mod\n"
    (tmp_path / "dd").write_text(dyndeps)
    assert deps_of(records_of(log).runs[0]) == {"a.o": {"b.o"}, "b.o": set()}


@pytest.mark.parametrize(("version", "order"), [(5, "abcd"), (6, "cabd"), (7, "cabd")])
def test_the_order_of_service_goes_by_version(project, version, order):
    log = project(steps(*"abc") + "build d: cc c\n", in_turn(*"cdba"), version=version)
    assert order_of(played(log, jobs=1)[0]) == list(order)


def test_a_step_that_stands_earlier_passes_those_that_have_waited(project):
    log = project("build a: cc b\n" + steps(*"bc"), in_turn(*"bac"))
    assert order_of(played(log, jobs=1)[0]) == list("bac")


def test_pools_come_from_the_step_or_its_rule(project):
    graph = (
        "n = 2\npool links\n  depth = $n\npool any\n  depth = 0\npool jobs\n  depth = 3\n"
        "rule link\n  command = x\n  pool = $which\nwhich = links\n"
        "build a: link\nbuild b: link\n  pool =\nbuild c: cc\n  pool = console\n"
        "build d: link\n  which = any\nbuild e: cc\n  pool = jobs\n"
    )
    records = records_of(project(graph, in_turn(*"abcde")))
    pools = [task.other_pools for task in records.runs[0].tasks]
    assert pools == [("links",), (), ("console",), (), ("jobs pool",)]
    sizes = {name: pool.slots for name, pool in records.pools.items()}
    assert sizes == {"jobs": 1, "links": 2, "console": 1, "jobs pool": 3}


def test_a_step_in_a_full_pool_holds_no_job_and_delays_no_other(project):
    graph = "pool p\n  depth = 1\nbuild a: cc\n  pool = p\nbuild b: cc\n  pool = p\n" + steps("c")
    log = project(graph, in_turn(*"abc"))
    assert [played(log, jobs=n)[0].wall_ns // SECOND for n in (1, 2, 3)] == [3, 2, 2]
    assert order_of(played(log, jobs=2)[0]) == list("acb")
    assert issue_sim.plan(issue_sim.load(log), ["mean<=2s"], workers=1).slots == {"jobs": 2}


def test_j_is_known_only_if_steps_waited(project):
    busy = [("a", 0, 1), ("b", 0, 2), ("c", 1, 2)]
    assert issue_sim.load(project(steps(*"abc"), busy)).ports["jobs"].slots == 2
    log = project(steps(*"ab"), busy[:2])
    assert issue_sim.load(log).ports["jobs"].slots is None


@pytest.mark.parametrize("version", [5, 7])
@pytest.mark.parametrize(
    "second",
    [
        [("a", 0, 5)],  # an output comes again
        [("c", 0, 1)],  # time runs back
        [("c", 0, 9)],  # only the file times tell
        [("c", 0, 1, 0)],  # it left no file
    ],
)
def test_each_build_is_a_run(project, second, version):
    log = project(steps(*"abc"), in_turn("a", "b"), second, version=version)
    runs = records_of(log).runs
    assert [[task.name for task in run.tasks] for run in runs] == [["a", "b"], [second[0][0]]]
    assert [trace.wall_ns for trace in played(log)] == [2 * SECOND, second[0][2] * SECOND]
    assert "holds 2 builds" in notes_of(log)


def test_a_build_after_a_short_one_that_left_no_file_is_told_by_the_graph(project):
    graph = "build a: cc\nbuild all: phony a\nbuild install: cc all\n"
    runs = records_of(project(graph, [("install", 0, 1, 0)], [("a", 0, 5)])).runs
    assert [run.wall for run in runs] == [SECOND, 5 * SECOND]


def test_a_copy_with_an_old_time_begins_no_build(project):
    log = project(steps(*"abc"), [("a", 0, 1, 1_600_000_000), ("b", 1, 2), ("c", 2, 3)])
    assert len(records_of(log).runs) == 1


@pytest.mark.parametrize("seed", range(8))
def test_a_rewritten_log_of_one_build_is_that_build(project, seed):
    names = [f"o{n}" for n in range(40)]
    log = project(steps(*names), in_turn(*names), in_turn("o3"), shuffled=40, seed=seed)
    runs = records_of(log).runs
    assert [(len(run.tasks), run.wall) for run in runs] == [(40, 40 * SECOND), (1, SECOND)]


def test_a_rewritten_log_of_several_builds_claims_no_time_or_size(project):
    names = [f"o{n}" for n in range(40)]
    log = project(steps(*names), in_turn(*names[:20]), in_turn(*names[20:]), shuffled=40)
    [run] = records_of(log).runs
    assert (len(run.tasks), run.wall, records_of(log).pools["jobs"].slots) == (40, None, None)
    assert "rewritten" in notes_of(log)


def test_lines_that_cannot_be_used_are_counted(project):
    log = project(steps(*"ab"), in_turn("a", "b", "gone"))
    log.write_text(log.read_text() + "3000\t40")
    assert "no such output (line 4)" in notes_of(log)
    assert "damaged (line 5)" in notes_of(log)


def test_a_graph_that_the_times_contradict_is_noted(project):
    log = project("build a: cc\nbuild b: cc a\n", [("a", 0, 2), ("b", 0, 3)])
    assert "build.ninja seems to have changed" in notes_of(log)


def test_the_log_is_found_by_its_folder_its_header_or_builddir(project, tmp_path):
    log = project("builddir = out\n" + steps("a"), in_turn("a"))
    expected = records_of(log).runs[0].tasks
    assert records_of(tmp_path).runs[0].tasks == expected
    log = log.rename(tmp_path / "j4.txt")
    assert records_of(log).runs[0].tasks == expected
    (tmp_path / "out").mkdir()
    assert records_of(log.rename(tmp_path / "out" / ".ninja_log")).runs[0].tasks == expected


def test_a_missing_or_foreign_build_file_is_named(project, tmp_path):
    log = project(steps("x"), in_turn("a"))
    assert refusal(log).startswith(f"{tmp_path / 'build.ninja'}: it does not belong to")
    assert ".ninja_log beside it" in refusal(tmp_path / "build.ninja")
    (tmp_path / "build.ninja").unlink()
    assert f"{tmp_path / 'build.ninja'}; name it with --build-file" in refusal(log)
    (tmp_path / "other.ninja").write_text(RULE + steps("a"))
    assert len(records_of(log, build_file=tmp_path / "other.ninja").runs) == 1


def test_each_build_of_a_multi_config_log_finds_its_own_build_file(project, tmp_path):
    debug, release = ([f"{config}/a.o", f"{config}/a"] for config in ("Debug", "Release"))
    log = project(steps(*debug), in_turn(*debug), in_turn(*release))
    graph = "build Release/a.o: cc\nbuild Release/a: cc Release/a.o\n"
    (tmp_path / "build-Release.ninja").write_text(RULE + graph)
    assert list(map(deps_of, records_of(log).runs)) == [
        {"Debug/a.o": set(), "Debug/a": set()},
        {"Release/a.o": set(), "Release/a": {"Release/a.o"}},
    ]


@pytest.mark.parametrize("version", [5, 7])
@pytest.mark.parametrize("file_time", [[], [0]])
def test_lines_slightly_out_of_order_are_one_build(project, version, file_time):
    times = [("a", 0, 1), ("b", 1, 2), ("c", 1, 2.004), ("d", 2.004, 3)]
    log = project(steps(*"abcd"), [(*step, *file_time) for step in times], version=version)
    header, a, b, c, d = log.read_text().splitlines()
    log.write_text("\n".join([header, a, c, b, d]))
    assert [(len(run.tasks), run.wall) for run in records_of(log).runs] == [(4, 3 * SECOND)]


def test_steps_share_the_cores_of_the_recording_machine(project):
    log = project(
        steps(*"abcdefgh"),
        [(name, n // 4 * 2, n // 4 * 2 + 2) for n, name in enumerate("abcdefgh")],
    )
    model = issue_sim.load(log, cores=2)
    walls = [issue_sim.run(model.with_slots({"jobs": n}), workers=1).wall.mean for n in (1, 2, 8)]
    assert walls == pytest.approx([8, 4, 4])
    assert "--cores" in refusal(log, cores=0)


def test_no_file_that_was_read_is_overwritten(project, command, tmp_path):
    (tmp_path / "more.ninja").write_text(steps("a"))
    log = project("include more.ninja\n", in_turn("a"))
    for name in ("build.ninja", "more.ninja", ".ninja_log"):
        before = (tmp_path / name).read_text()
        assert "also an input" in command("run", log.parent, "--trace", name, exits=2)
        assert (tmp_path / name).read_text() == before


@pytest.mark.parametrize(
    ("graph", "cause"),
    [
        ("build a: cx\n", "build.ninja: line 3: unknown rule 'cx'"),
        ("build a cc\n", "line 3: write 'build OUTPUTS: RULE INPUTS'"),
        ("build a: cc $\n b\nbuild b: cc\n  pool = p\n", "line 5: unknown pool 'p'"),
        ("pool p\n", "a pool needs"),
        ("x = 5$%\n", "written '$$'"),
        ("\tx = 1\n", "line 3: an indented line"),
        ("include gone.ninja\n", "gone.ninja: cannot be read"),
        ("include build.ninja\n", "includes itself"),
        ("build a: cc b\nbuild b: cc a\n", "cycle"),
        ("x = 1234\n" + "x = $x$x\n" * 99, "passes the limit"),
    ],
)
def test_a_bad_build_file_is_refused_with_its_place(project, monkeypatch, graph, cause):
    monkeypatch.setattr("issue_sim.inputs.ninja._MOST_CHARACTERS", 2**20)
    assert cause in refusal(project(graph, in_turn("a")))
