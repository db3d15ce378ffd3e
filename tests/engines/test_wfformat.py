import json

import pytest

from issue_sim import InputError, load, simulate
from tests.engines.reading import records_of
from tests.shared_data import SHARED

S = 10**9


@pytest.mark.parametrize("path", sorted(SHARED.glob("wfformat/*.json")), ids=lambda path: path.stem)
def test_a_recorded_workflow_agrees_with_independent_figures(shared, command, path):
    facts = json.loads((shared / "wfformat-facts.json").read_text())[path.name]
    [run] = records_of(path).runs
    assert len(run.tasks) == facts["tasks"]
    assert sum(len(task.deps) for task in run.tasks) == facts["edges"]
    assert load(path).ports["cores"].slots == facts["total_cores"]
    assert run.wall / S == facts["recorded_makespan_seconds"]
    for size, fact in ("open", "critical_path_seconds"), (1, "work_seconds"):
        result = command("run", path, f"--slots=cores={size}", "--no-gains", "--json")
        assert result["shares"]["succeeded"] == 1
        assert result["wall"]["mean"] == pytest.approx(facts[fact], abs=1e-6)
        assert result["recorded"] == facts["recorded_makespan_seconds"]


@pytest.fixture
def workflow():
    return {
        "specification": {
            "tasks": [
                {"id": "b", "name": "step", "parents": [], "inputFiles": ["raw", "made"]},
                {
                    "id": "a",
                    "name": "step",
                    "children": ["b"],
                    "inputFiles": ["raw"],
                    "outputFiles": ["made"],
                },
            ],
            "files": [{"id": "raw", "sizeInBytes": 10**9}, {"id": "made", "sizeInBytes": 7}],
        },
        "execution": {
            "makespanInSeconds": 9.5,
            "executedAt": "19700101T010001+0100",
            "tasks": [
                {"id": "a", "runtimeInSeconds": 1.1, "coreCount": 2.5},
                {"id": "b", "runtimeInSeconds": 2},
            ],
            "machines": [{"cpu": {"coreCount": 4}}, {"cpu": {"coreCount": 2}}],
        },
    }


@pytest.fixture
def saved(tmp_path, workflow):
    def save():
        path = tmp_path / "run.json"
        path.write_text(json.dumps({"name": "app", "workflow": workflow}))
        return path

    return save


def test_an_instance_becomes_one_recorded_run(saved):
    [run] = records_of(saved()).runs
    a, b = run.tasks
    assert (run.workload, run.wall, load(saved()).ports["cores"].slots) == ("app", 9.5 * S, 6)
    assert (a.name, a.duration, a.claim, a.kind) == ("a", 1_100_000_000, 3, "step")
    assert (b.deps, b.claim, b.input_bytes) == ({"a"}, 1, 10**9 + 7)


def test_a_claim_is_never_narrowed_to_fit(saved):
    model = load(saved())
    [trace] = simulate(model.with_slots({"cores": 2}))
    assert (trace.status, trace.primary, model.widest_claim("cores")) == ("failed", "a", 3)


@pytest.mark.parametrize(
    ("machines", "slots", "note"),
    [
        ([], None, "unbounded"),
        ([{"cpu": {"coreCount": 1}}], 3, "claims 3 cores"),
        ([{"cpu": {"coreCount": 8}}, {}], 8, "not counted"),
    ],
)
def test_an_assumed_size_is_noted(workflow, saved, machines, slots, note):
    workflow["execution"]["machines"] = machines
    model = load(saved())
    assert model.ports["cores"].slots == slots
    assert note in " ".join(model.notes)


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("specification", {"parents": ["b"]}, "b -> a -> b"),
        ("specification", {"parents": ["z"]}, "unknown task 'z'"),
        ("specification", {"children": ["z"]}, r"tasks\[1\]: unknown task 'z'"),
        ("specification", {"id": "b"}, "two tasks have the id 'b'"),
        ("execution", {"id": "z"}, "no run time is recorded for task 'b'"),
        ("execution", {"runtimeInSeconds": -1}, r"tasks\[1\].runtimeInSeconds: .* not -1"),
        ("execution", {"runtimeInSeconds": None}, r"tasks\[1\].runtimeInSeconds: expected a"),
    ],
)
def test_a_bad_task_is_refused(workflow, saved, part, change, message):
    workflow[part]["tasks"][1].update(change)
    with pytest.raises(InputError, match=message):
        load(saved())


def test_an_instance_that_was_never_run_or_is_too_old_is_refused(workflow, saved):
    del workflow["execution"]
    with pytest.raises(InputError, match="workflow: the key 'execution' is missing"):
        load(saved())
    workflow["jobs"] = []
    with pytest.raises(InputError, match="older than WfFormat"):
        load(saved())


def test_a_machine_that_is_listed_twice_counts_once(saved, workflow):
    named = [{"nodeName": name, "cpu": {"coreCount": 4}} for name in ("n1", "n2", "n1")]
    workflow["execution"]["machines"] = [*named, {"nodeName": "n2"}]
    records = records_of(saved())
    assert (records.pools["cores"].slots, records.notes) == (8, ())


def test_version_1_6_adds_metrics_and_more_letters_for_ids(saved, workflow):
    workflow["specification"]["metrics"] = {"numberOfTasks": 2}
    workflow["execution"]["metrics"] = {"totalWork": 3.1}
    for part in workflow.values():
        next(task for task in part["tasks"] if task["id"] == "a")["id"] = "in:raw/a"
    assert records_of(saved()).runs[0].tasks[1].deps == {"in:raw/a"}
