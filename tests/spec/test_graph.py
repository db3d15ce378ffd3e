"""Rules G: canonical order, cycles and labels."""

import pickle

import pytest

from issue_spec import CycleError
from issue_spec.limits import PLAIN, Terms
from issue_spec.machine import Graph, Labeller, Labels, canonical_order
from tests.spec.desk import Desk


class Node:
    __hash__ = None

    def __init__(self, label):
        self.label, self.deps = label, []

    def __eq__(self, other):
        return True  # Ops are told apart by identity alone.


def numbered(entries, **deps):
    nodes = {label: Node(label) for label in [*entries, *deps, *"".join(deps.values())]}
    for label, needs in deps.items():
        nodes[label].deps = [nodes[dep] for dep in needs]
    listed = [nodes[label] for label in entries]
    order, ordinals = canonical_order(listed, lambda node: node.deps, lambda node: node.label)
    return "".join(node.label for node in order), ordinals


def test_g2_g3_each_op_is_numbered_once_after_its_deps_as_listed():
    order, deps = numbered("deaf", d="cb", c="a", b="aa", e="d")
    assert (order, deps) == ("acbdef", [(), (0,), (0, 0), (1, 2), (3,), ()])


def test_g3_a_graph_listed_deps_first_is_numbered_as_listed():
    assert numbered("zyx", x="yz") == ("zyx", [(), (), (1, 0)])


def test_a_long_chain_needs_no_recursion():
    nodes = [Node(str(number)) for number in range(3000)]
    for node, dep in zip(nodes[1:], nodes, strict=False):
        node.deps = [dep]
    order, _ = canonical_order(nodes[-1:], lambda node: node.deps, str)
    assert [node.label for node in order] == [node.label for node in nodes]


@pytest.mark.parametrize(
    ("deps", "ring"),
    [
        ({"a": "a"}, "a -> a"),
        ({"a": "xb", "x": "y", "b": "c", "c": "d", "d": "b"}, "b -> c -> d -> b"),
    ],
)
def test_g4_a_cycle_is_spelled_out(deps, ring):
    with pytest.raises(CycleError) as raised:
        numbered("a", **deps)
    for error in (raised.value, pickle.loads(pickle.dumps(raised.value))):
        assert str(error) == f"these ops form a cycle, each needing the next: {ring}"


def test_a_long_cycle_is_cut_in_the_middle():
    labels = [str(number) for number in range(40)]
    assert "more" not in str(CycleError(labels[:39]))
    shown = str(CycleError(labels)).split(": ")[1].split(" -> ")
    assert shown == [*labels[:20], "(2 more)", *labels[22:], "0"]


def test_g5_a_label_that_is_taken_gets_the_first_free_suffix():
    taken = list(map(Labeller().take, ["a", "a~3", "a", "a", "a~2", "b", "a"]))
    assert taken == ["a", "a~3", "a~2", "a~4", "a~2~2", "b", "a~5"]


def test_an_op_may_have_any_number_of_dependents():
    leaves = [f"leaf{number}" for number in range(12)]
    desk = Desk().add("root " + " ".join(f"{leaf}(root)" for leaf in leaves))
    desk.play("0 start")
    assert desk.give("1 finish root") == ", ".join(f"issue {leaf}" for leaf in leaves)


def test_a_graph_is_plain_unless_an_op_has_terms():
    assert Graph([[], [0]]).terms == [PLAIN, PLAIN]
    assert Graph([[], [0]]).plain and Graph([[]], [Terms()]).plain
    assert not Graph([[], []], [PLAIN, Terms(priority=1)]).plain


def test_b3_a_graph_is_pickled_whole_with_its_fallbacks():
    graph = pickle.loads(
        pickle.dumps(Graph([(), (), (0, 1)], [PLAIN, PLAIN, Terms(fallback=True)]))
    )
    assert (list(graph.deps), graph.fallbacks, graph.roots) == ([(), (), (0,)], {2: 1}, [0])


def test_g5_a_runs_labels_are_unique_and_a_child_passes_over_one_that_is_taken():
    fan_out = {"fan_out": "strict", "items": 1}
    desk = (
        Desk().add("a b c d", d=fan_out).follow("0 start | issue a, issue b, issue c, issue d[0]")
    )
    labels = Labels(desk.runs["run"], ["x", "x", "y[0]", "y"].__iter__)
    assert labels.all() == ["x", "x~2", "y[0]", "y", "y[0]~2"]


def test_the_terms_of_every_op_count():
    assert Graph([[], []], [PLAIN, Terms(slots=2)]).slots == [1, 2]
