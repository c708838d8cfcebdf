import pytest

from tensorbroker_protocol.graph import pack_structure, parse_structure

X = ("input", ("float32", (2, 3)), ())


def test_shapes_and_scalar_places_are_worked_out():
    entries = [X, ("scalar", ("float32",), ()), ("add", (), (0, 1)), ("reduce", ("argmax", (1,)), (2,))]
    graph = parse_structure(pack_structure(entries, [3]))
    assert [node.spec for node in graph.nodes[2:]] == [("float32", (2, 3)), ("int64", (2,))]
    assert (graph.inputs, graph.scalar_offsets, graph.dependants([1])) == ([0], {1: 0}, {1, 2, 3})


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        (("launch", (), (0,)), "unknown op"),
        (("negative", (), (1,)), "does not come before"),
        (("negative", (), (-1,)), "does not come before"),
        (("add", (), (0,)), "takes 2 operands"),
        (("bitwise_and", (), (0, 0)), "not defined for float32"),
        (("cast", ("object",), (0,)), "unknown dtype"),
        (("view", ((7,), (1,), 0), (0,)), "outside its base"),
        (("view", ((2,), (-1,), 0), (0,)), "outside its base"),
        (("view", ((2**40, 2**40), (0, 0), 0), (0,)), "too large"),
        (("assign", ((2, 3), (0, 1), 0), (0, 0)), "overlap"),
        (("reduce", ("sum", (0, 0)), (0,)), "cannot reduce"),
        (("matmul", (), (0, 0)), "cannot multiply"),
        (("concat", (2,), (0, 0)), "cannot concatenate"),
        (X, "cannot be one of its inputs"),
    ],
)
def test_a_wrong_graph_is_refused(entry, cause):
    with pytest.raises((ValueError, TypeError, IndexError), match=cause):
        parse_structure(pack_structure([X, entry], [1]))
