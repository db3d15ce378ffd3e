"""GitHub's jobs, with the keys and spellings of its API, and their workflow."""

import json
from datetime import datetime, timedelta
from itertools import count

import pytest

from tests.engines.reading import deps_of, notes_of, played, records_of, refusal

MINUTE = 60 * 10**9
IDS = count(1)
CI = """
name: CI
on: push
jobs:
  build: {name: Build it}
  test:
    needs: build
    strategy: {matrix: {shard: [1, 2]}}
  sign: {needs: test}
  ship: {needs: [sign]}
"""


def job(name, created, started, ended, **keys):
    """Times are in minutes."""
    times = (datetime(2025, 3, 1) + timedelta(minutes=at) for at in (created, started, ended))
    written = [f"{time.isoformat()}Z" for time in times]
    return {
        "id": next(IDS),
        "run_id": 7,
        "run_attempt": 1,
        "workflow_name": "CI",
        "status": "completed",
        "conclusion": "success",
        **dict(zip(("created_at", "started_at", "completed_at"), written, strict=True)),
        "name": name,
        "steps": [],
        "labels": ["linux"],
        "runner_name": "GitHub Actions 1",
        **keys,
    }


def ci_run(at=0, **keys):
    return [
        job("Build it", at + 1, at + 1, at + 3, **keys),
        job("test (1)", at + 3, at + 3, at + 7, **keys),
        job("test (2)", at + 3, at + 3, at + 8, **keys),
        job("sign", at + 8, at + 8, at + 7, **keys)
        | {"conclusion": "skipped", "labels": [], "runner_name": None},
        job("ship", at + 8, at + 8, at + 9, **keys),
    ]


def page(jobs, total=None):
    return json.dumps({"total_count": total or len(jobs), "jobs": jobs})


@pytest.fixture
def saved(tmp_path):
    def write(jobs, workflow=CI, name="jobs.json"):
        (tmp_path / name).write_text(jobs if isinstance(jobs, str) else page(jobs))
        (tmp_path / "ci.yml").write_text(workflow)
        return tmp_path / name, tmp_path / "ci.yml"

    return write


def test_needs_pass_through_matrices_and_skipped_jobs(saved):
    files = saved(ci_run())
    [run] = records_of(*files).runs
    assert deps_of(run) == {
        "Build it": set(),
        "test (1)": {"Build it"},
        "test (2)": {"Build it"},
        "ship": {"test (1)", "test (2)"},
    }
    assert (run.workload, run.wall) == ("CI", 8 * MINUTE)
    assert [played(*files, linux=n)[0].wall_ns for n in (1, 2)] == [12 * MINUTE, 8 * MINUTE]
    assert "Skipped jobs: 1, such as 'sign'" in notes_of(*files)


def test_every_way_of_saving_gives_the_same_run(saved, tmp_path):
    jobs = ci_run()
    first, second = page(jobs[:2], 5), page(jobs[2:], 5)
    expected = records_of(*saved(jobs))
    for text in (first + second, f"[{first},{second}]", json.dumps(jobs), page(jobs) * 2):
        assert records_of(*saved(text)) == expected
    assert records_of(*saved("\n".join(map(json.dumps, jobs)), name="jobs.jsonl")) == expected
    assert "--paginate" in notes_of(*saved(first))
    _, workflow = saved(second, name="more.json")
    assert records_of(tmp_path, workflow) == expected


def test_a_folders_runs_arrive_when_they_did_and_share_runners(saved, tmp_path):
    saved(ci_run(1, run_id=8), name="8.json")
    saved('{"message": "API rate limit exceeded"}', name="9.json")
    _, workflow = saved(ci_run(), name="7.json")
    traces = played(tmp_path, workflow, linux=1)
    assert [trace.started_ns for trace in traces] == [0, MINUTE]
    assert max(trace.started_ns + trace.wall_ns for trace in traces) == 24 * MINUTE
    assert "passed over: 1, such as '9.json'" in notes_of(tmp_path, workflow)


def test_each_set_of_labels_is_a_port(saved):
    labels = [["self-hosted", "gpu"], ["GPU", "self-hosted"], ["self-hosted"]]
    files = saved([job(f"test ({n})", 0, n, n + 1, labels=each) for n, each in enumerate(labels)])
    assert list(records_of(*files).pools) == ["self-hosted", "self-hosted,gpu"]
    assert "Runners that served several: 1" in notes_of(*files)


def test_a_rerun_is_a_run_of_its_own_and_carried_over_jobs_count_once(saved):
    first = [job("Build it", 0, 0, 2), job("test (1)", 2, 2, 3, conclusion="failure")]
    again = [
        job("Build it", 600, 0, 2, run_attempt=2),
        job("test (1)", 600, 601, 604, run_attempt=2),
    ]
    files = saved(first + again)
    runs = [(run.title, run.wall, len(run.tasks)) for run in records_of(*files).runs]
    assert runs == [("7", 3 * MINUTE, 2), ("7 (attempt 2)", 4 * MINUTE, 1)]
    assert "Reruns, each played as a run of its own: 1" in notes_of(*files)
    assert "?filter=all" in notes_of(*saved(again))


def test_odd_jobs_are_counted(saved):
    jobs = [
        job("Build it", 1, 0, 2),
        job("test (1)", 2, 4, 3),
        job("test (2)", 2, 2, 9, conclusion="cancelled", runner_name=""),
        job("test (3)", 2, 2, 9, conclusion="cancelled"),
        job("Test report", 2, 2, 2, labels=[], runner_name=None),
        job("Build it", 5, 5, 5, run_id=8, status="in_progress", completed_at=None),
    ]
    [run] = records_of(*saved(jobs)).runs
    assert [task.ending for task in run.tasks] == ["finished", "gave_up", "cancelled"]
    assert run.wall is None
    for words in ("at their start: 1", "end is before the start", "no runner: 1", "under way: 1"):
        assert words in notes_of(*saved(jobs))


def test_max_parallel_holds_within_each_run_and_not_across_runs(saved):
    legs = [(0, 3), (0, 1), (1, 2), (2, 4)]
    jobs = [
        job(f"test ({n})", 0, *times, run_id=run) for run in (1, 2) for n, times in enumerate(legs)
    ]
    workflow = "jobs: {test: {strategy: {max-parallel: 2, matrix: {n: [0, 1, 2, 3]}}}}"
    assert [trace.wall_ns for trace in played(*saved(jobs, workflow))] == [4 * MINUTE] * 2
    assert "no plain number" in notes_of(
        *saved(jobs, workflow.replace("2,", "'${{ vars.N }}',", 1))
    )


def test_names_with_expressions_and_names_cut_short_find_their_jobs(saved):
    workflow = """
    jobs:
      a: {name: 'on ${{ matrix.os }}', strategy: {matrix: {os: [linux], include: [{os: mac}]}}}
      b: {name: 'on ${{ matrix.py }}', needs: a, strategy: {matrix: {py: [3.10]}}}
      c: {name: on linux docs, needs: b}
      d: {name: '[d]', needs: c, strategy: {matrix: '${{ fromJSON(needs.c.outputs.all) }}'}}
    """
    names = ["on mac", "on 3.10", "on linux docs", "[d] (" + "x" * 92 + "..."]
    jobs = [job(name, n, n, n + 1) for n, name in enumerate(names)]
    deps = deps_of(records_of(*saved(jobs, workflow)).runs[0])
    assert list(deps.values()) == [set(), *({name} for name in names[:-1])]


def test_jobs_that_their_names_do_not_tell_apart_go_by_their_times(saved):
    workflow = """
    jobs:
      a: {name: '${{ matrix.name }}', strategy: {matrix: '${{ fromJSON(vars.A) }}'}}
      b: {name: '${{ matrix.name }}', needs: a, strategy: {matrix: '${{ fromJSON(vars.B) }}'}}
      ship: {needs: b}\t# a tab before a comment
    """
    jobs = [job("x", 0, 0, 5), job("y", 0, 1, 4), job("z", 5, 5, 7), job("ship", 7, 7, 8)]
    deps = deps_of(records_of(*saved(jobs, workflow)).runs[0])
    assert deps == {"x": set(), "y": set(), "z": {"x", "y"}, "ship": {"x", "y", "z"}}


@pytest.mark.parametrize("runner", [None, ""])
def test_a_job_that_failed_with_no_runner_never_ran(saved, runner):
    blocked = job("Build it", 0, 0, 24 * 60, run_id=8, conclusion="failure", runner_name=runner)
    traces = played(*saved([job("Build it", 60, 60, 65), blocked]), linux=1)
    assert [trace.wall_ns for trace in traces] == [5 * MINUTE] * 2


@pytest.mark.parametrize(
    ("label", "pool"),
    [
        ("runs-on={}/runner=2cpu", "runs-on=RUN/runner=2cpu"),
        ("codebuild-a-{}-1", "codebuild-a-RUN"),
    ],
)
def test_a_runs_id_in_a_label_makes_no_pool(saved, label, pool):
    jobs = [job("Build it", n, n, 9, run_id=n, labels=[label.format(n)]) for n in (1, 2, 3)]
    assert list(records_of(*saved(jobs)).pools) == [pool]


@pytest.mark.parametrize("root", [".", "$"])
def test_a_called_workflow_is_read_or_else_its_order_is_inferred(saved, tmp_path, root):
    workflow = """
    jobs:
      first: {}
      call: {needs: first, uses: ./.github/workflows/inner.yml}
      last: {needs: call}
    """.replace("./", f"{root}/")
    names = ["first", "call / a", "call / b", "call / c", "last"]
    files = saved([job(name, n, n, n + 1) for n, name in enumerate(names)], workflow)
    assert deps_of(records_of(*files).runs[0])["call / c"] == {"first", "call / a", "call / b"}
    assert "no workflow file at hand" in notes_of(*files)
    (tmp_path / "inner.yml").write_text("jobs: {a: {}, b: {}, c: {needs: a}}")
    deps = deps_of(records_of(*files).runs[0])
    assert (deps["call / b"], deps["call / c"]) == ({"first"}, {"first", "call / a"})
    assert deps["last"] == set(names[1:4])


def test_a_job_that_the_workflow_has_since_lost_still_counts(saved):
    files = saved([*ci_run(), job("lint", 3, 3, 4), *ci_run(60, run_id=8)])
    assert deps_of(records_of(*files).runs[0])["lint"] == {"Build it"}
    assert "such as 'lint'" in notes_of(*files)


@pytest.mark.parametrize(
    ("workflow", "cause"),
    [
        ("jobs: {other: {}}", "it has no job 'Build it'"),
        ("jobs: {a: {needs: b}}", "jobs.a: unknown job 'b'"),
        ("jobs: {a: {needs: a}}", "cycle"),
        ("jobs: [", "not valid YAML"),
        ("- " * 2000, "nests too deeply"),
        ("name: x", "no table of 'jobs'"),
    ],
    ids=lambda text: text[:20],
)
def test_a_foreign_or_bad_workflow_is_named(saved, workflow, cause):
    jobs, path = saved(ci_run(), workflow)
    assert refusal(jobs, path).startswith(f"{path}: ")
    assert cause in refusal(jobs, path)


def test_a_missing_workflow_and_other_lists_are_refused(saved, tmp_path):
    jobs, workflow = saved(ci_run())
    assert "--workflow" in refusal(jobs)
    assert "gone.yml: cannot be read" in refusal(jobs, tmp_path / "gone.yml")
    for other in (
        '{"total_count": 1, "workflow_runs": [{"id": 1}]}',
        '{"jobs": [{"databaseId": 1}]}',
    ):
        assert "use gh api --paginate" in refusal(*saved(other))
    assert "Skipped jobs: 1" in refusal(saved(ci_run()[3:4])[0], workflow)


@pytest.mark.parametrize("question", ["plan --target mean<=10m", "fit -o m.toml", "backtest"])
def test_the_commands_take_the_workflow(saved, command, question):
    saved([each for n in range(3) for each in ci_run(60 * n, run_id=n)])
    text = command(*question.split(), "jobs.json", "--workflow", "ci.yml")
    assert "Skipped jobs: 3" in " ".join(text.split())
