"""A packed graph gives each call its own results, whatever its neighbours and its padding hold."""

import numpy as np
import pytest

import tensorbroker as tb
from support.graphs import interpret, with_rubbish
from support.text_programs import WEIGHTS, TextProgram, inputs
from tensorbroker_protocol.ops.graph import parse_template
from tensorbroker_worker.compiler.packing.rewrite import pack


def arrays_of(call):
    return [node.payload.array if node.op == "upload" else tb.Tensor(node).numpy() for node in call.inputs]


def run_packed(calls, rng):
    """The flat outputs of the calls behind some results, end to end, or else why they cannot be packed."""
    (program,), given = {call.program for call in calls}, [arrays_of(call) for call in calls]
    template = parse_template(program.structure)
    private = [n for n, own in enumerate(zip(*given)) if not all(np.array_equal(x, own[0]) for x in own)]
    packing, obstacle, *_ = pack(template, calls[0].sizes, program.scalars, private)
    if packing is None:
        return obstacle
    counts = [1 if packing.texts is None else call.sizes[packing.texts] for call in calls]
    lengths = np.repeat([call.sizes[packing.tokens] for call in calls], counts)
    sizes = (int(lengths.sum() + rng.choice([0, 9])), int(len(lengths) + rng.choice([0, 5])), int(lengths.max()))
    levels = [lengths] if packing.texts is None else [lengths, counts]
    starts = [np.pad(np.cumsum([0, *own]), (0, sizes[1] - len(own)), "edge") for own in levels]
    packed = packing.program(sizes)
    graph = packed.template.at(sizes)
    arrays = [
        with_rubbish(np.concatenate([own[n].ravel() for own in given]), graph.nodes[index].spec, rng)
        if n in private
        else given[0][n]
        for n, index in enumerate(graph.inputs[:-1])
    ]
    with np.errstate(all="ignore"):
        outputs = interpret(
            graph, [*arrays, np.concatenate(starts, dtype="int32")], program.scalars + packed.scalars(sizes)
        )
    return [x.ravel() for x in outputs]


def test_keys_and_values_that_heads_share_are_not_copied_for_each(cpu):
    def attend(x):
        query = x.reshape(-1, 4, 2).swapaxes(0, 1)
        shared = tb.broadcast_to(query[::2, None], (2, 2, x.shape[0], 2)).reshape(query.shape)
        return tb.nn.attention(query, shared, shared)

    compiled = tb.compile(attend)
    *_, call = (compiled(np.ones((length, 8), "float32"))._node.payload for length in (3, 5))
    packing = pack(parse_template(call.program.structure), call.sizes, call.program.scalars, [0]).packing
    nodes = packing.program((16, 4, 16)).template.at((16, 4)).nodes
    (attention,) = [node for node in nodes if node.op == "packed_attention"]
    assert [nodes[x].spec.shape for x in attention.operands[:3]] == [(16, 4, 2), (16, 2, 2), (16, 2, 2)]


@pytest.mark.parametrize("texts", [(1, 1, 1, 1), (3, 3, 3, 3), (2, 5, 3, 4)], ids=["one", "fixed", "varying"])
def test_random_text_programs_give_numpys_values(cpu, long, texts):
    rng = np.random.default_rng(0)
    for seed in range(1500 if long else 64):
        program = TextProgram(seed)
        compiled = tb.compile(lambda *arrays, program=program: program(tb, WEIGHTS, *arrays))
        requests = [inputs(n, length, seed + n) for n, length in zip(texts, (13, 6, 21, 9))]
        for request in requests * 2:  # after which one trace serves them all
            compiled(*request)
        expected = [program.expected(*request) for request in requests]
        try:
            outputs = run_packed([compiled(*request)[0]._node.payload for request in requests], rng)
        except IndexError:
            # Attention that is spelt out refuses NaN, and the batch's calls then run one by one.
            assert any(np.isnan(own[-1]).any() for own in expected), f"seed {seed}"
            continue
        if isinstance(outputs, str):
            assert not program.packs, f"seed {seed}: {outputs}"
            continue
        for actual, parts in zip(outputs, zip(*expected), strict=True):
            own = np.split(actual, np.cumsum([part.size for part in parts]))
            for flat, part in zip(own, parts):
                np.testing.assert_allclose(flat, part.ravel(), 1e-3, 1e-3, err_msg=f"seed {seed}")
