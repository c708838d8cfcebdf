import pytest

from tensorbroker_protocol.ops.graph import MAX_NODES, pack_structure, parse_template

X = ("input", ("float32", (2, 3)), ())


def test_shapes_and_scalar_places_are_worked_out():
    entries = [X, ("scalar", ("float32",), ()), ("add", (), (0, 1)), ("reduce", ("argmax", (1,)), (2,))]
    graph = parse_template(pack_structure(entries, [3])).at()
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
        (("view", ((1,) * 33, (0,) * 33, 0), (0,)), "at most 32 axes, not 33"),
        (("assign", ((2, 3), (0, 1), 0), (0, 0)), "overlap"),
        (("reduce", ("sum", (0, 0)), (0,)), "cannot reduce"),
        (("matmul", (), (0, 0)), "cannot multiply"),
        (("concat", (2,), (0, 0)), "cannot concatenate"),
        (X, "cannot be one of its inputs"),
    ],
)
def test_a_wrong_graph_is_refused(entry, cause):
    with pytest.raises((ValueError, TypeError, IndexError), match=cause):
        parse_template(pack_structure([X, entry], [1])).at()


def test_a_graph_holds_as_many_nodes_as_is_stated():
    entries = [X, *(("negative", (), (n,)) for n in range(MAX_NODES))]
    assert len(parse_template(pack_structure(entries[:-1], [1])).at().nodes) == MAX_NODES
    with pytest.raises(ValueError, match="at most 131072 items"):
        parse_template(pack_structure(entries, [1])).at()


def test_the_sender_hears_of_a_graph_with_too_many_values():
    with pytest.raises(ValueError, match="at most 2097152 values"):
        pack_structure([X, *[("concat", (0,), (0,) * 1000)] * 2100], [1])


@pytest.mark.parametrize(
    "entry",
    [
        *[("x" * 10**5, (), ()), ("cast", ("x" * 10**5,), (0,)), ("iota", ("x" * 10**5, ()), ())],
        *[("scan", ("x" * 10**5, 0), (0,)), ("reduce", ("x" * 10**5, ()), (0,))],
        ("reduce", ("sum", (0,) * 10**5), (0,)),
    ],
    ids=range(6),
)
def test_a_refusal_does_not_repeat_a_long_input(entry):
    with pytest.raises((ValueError, TypeError)) as refusal:
        parse_template(pack_structure([X, entry], [1])).at()
    assert len(str(refusal.value)) < 200
