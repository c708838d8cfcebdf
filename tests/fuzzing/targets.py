"""Each target takes bytes, and fails an assertion if they have done harm.

`session(terms)` opens a raw session with a worker that has a device.
"""

import contextlib

import numpy as np

from fuzzing.graphs import EDGES, Choices, RandomGraph, is_light
from support.raw_sessions import ON_DEVICE, ON_HOST
from tensorbroker_protocol import codec
from tensorbroker_protocol.errors import ProtocolError
from tensorbroker_protocol.messages import compute, control, objects
from tensorbroker_protocol.ops.graph import pack_structure, parse_template
from tensorbroker_protocol.records import Record

CODECS = (
    *(compute.TO_WORKER, compute.FROM_WORKER, control.TO_BROKER, control.FROM_BROKER),
    *(objects.TO_STORE, objects.FROM_STORE),
)
encode = compute.TO_WORKER.encode
# What valid work can still run into.
_REFUSALS = {
    "IndexError": "out of range",
    "LinAlgError": "",
    "OutOfMemory": "",
    "ValueError": "negative integer powers",
}


def decoding(data):
    """Anything is either refused with a short reason, or is records that survive the trip back."""
    for conversation in CODECS:
        try:
            records = conversation.decode(data)
        except ProtocolError as error:
            assert len(str(error)) < 200
        else:
            packed = conversation.encode(records)
            assert conversation.encode(conversation.decode(packed)) == packed
    with contextlib.suppress(ValueError, TypeError, IndexError):
        nodes = parse_template(data).at().nodes
        for node in nodes:
            if node.op in ("view", "assign") and 0 < node.attrs.size <= 10_000:
                shape, strides, offset = node.attrs
                # Counted one by one, in Python's own integers, and not as the rule under test does it.
                reached = {offset + sum(map(int.__mul__, at, strides)) for at in np.ndindex(shape)}
                assert min(reached) >= 0 and max(reached) < nodes[node.operands[0]].spec.size
                assert node.op == "view" or len(reached) == node.attrs.size


def _steps(graph):
    uploads = [compute.Upload(n, *spec, data) for n, (spec, data) in enumerate(graph.arrays, 1)]
    outputs = tuple(1000 + index for index in graph.outputs)
    run = compute.Run(0, tuple(upload.id for upload in uploads), outputs, (), graph.scalars)
    return [compute.Bind(0, pack_structure(graph.entries, graph.outputs)), *uploads, run]


def _results(graph, session, terms):
    results = []
    with session(terms) as ask:
        assert ask(encode([*_steps(graph), compute.Wait(1)])) == compute.Done(1), graph.entries
        for index in graph.outputs:
            answer = ask(encode([compute.Read(2, 1000 + index)]))
            assert isinstance(answer, compute.Done), (answer, graph.entries)
            if (failure := answer.failure) is None:
                assert len(answer.data) == graph.specs[index].nbytes, (index, graph.entries)
            else:
                assert _REFUSALS.get(failure.kind, "?") in failure.message, (failure, graph.entries)
            results.append(answer.data)
    return results


def host_graphs(data, session):
    """Whatever the rules accept, NumPy computes."""
    _results(RandomGraph(Choices(data), exact=False), session, ON_HOST)


def device_graphs(data, session):
    """Shaders have no bounds checks, and NumPy has. A kernel that strayed from its tensors would differ from it."""
    graph = RandomGraph(Choices(data), exact=True)
    on_host, on_device = (_results(graph, session, terms) for terms in (ON_HOST, ON_DEVICE))
    for index, expected, actual in zip(graph.outputs, on_host, on_device):
        # A kernel does not look at a bad index whose result nothing reads.
        assert None in (expected, actual) or actual == expected, (index, graph.outputs, graph.entries)


def _damaged(value, choices, depth=0):
    """The value with one part of it replaced, dropped or repeated."""
    if isinstance(value, tuple | list | Record) and list(value) and (depth < 2 or choices.below(6)):
        value = list(value)
        at = choices.below(len(value))
        middle = choices.pick(([], [value[at]] * 2, None, None, None, None, None, None))
        return [
            *value[:at],
            *([_damaged(value[at], choices, depth + 1)] if middle is None else middle),
            *value[at + 1 :],
        ]
    if type(value) is int and choices.below(4):
        return choices.number(-1, 16)
    return choices.pick((None, True, 0.5, "", "float32", "view", b"", b"\0" * 8, (), [[]], choices.pick(EDGES)))


def _other_step(choices):
    tensor = choices.pick((1, 2, 1001, 1002, 0, choices.number(0, 3)))
    return choices.pick(
        (
            compute.Free((tensor,)),
            compute.Upload(tensor, "int32", choices.shape(), None),
            compute.Chunk(tensor),
            compute.Isolate(True),
            compute.Unmap("x"),
            compute.Run(0, (tensor,), (tensor,)),
            compute.Unbind((tensor,)),
            compute.Bind(tensor, b"", (compute.Weight(tensor, "int32", (), "0" * 64),)),
        )
    )


def messages(data, session):
    """A session may be lost, with a reason."""
    choices = Choices(data)
    graph = RandomGraph(choices, exact=True)
    steps = _steps(graph)
    if not choices.below(3):
        structure = codec.pack(_damaged((graph.entries, graph.outputs), choices))
        with contextlib.suppress(ValueError, TypeError, IndexError):
            if not is_light(parse_template(structure).at().nodes):
                return
        steps[0] = compute.Bind(0, structure)
    for _ in range(choices.below(3)):
        steps.insert(choices.below(len(steps) + 1), _other_step(choices))
    inputs = steps[-1].inputs if isinstance(steps[-1], compute.Run) else ()
    requests = (
        compute.Read(1, choices.pick((1, *(1000 + index for index in graph.outputs)))),
        compute.Call(1, 0, inputs, timeout=choices.pick((None, 0.0, 9.0)), scalars=graph.scalars),
        compute.Call(1, 0, tuple(data for _, data in graph.arrays), scalars=graph.scalars),
        *(compute.Wait(1, inputs), compute.Purge(1), compute.Inspect(1)),
    )
    message = codec.unpack(encode([*steps, choices.pick(requests)]))
    for _ in range(choices.below(3)):
        message = _damaged(message, choices)
    header = codec.pack(message)
    with contextlib.suppress(ProtocolError):
        if [type(record) for record in compute.TO_WORKER.decode(header)] == [compute.Cancel]:
            return  # it has no answer
    with session(ON_HOST) as ask:
        failure = getattr(ask(header, choices.pick((None, b"", b"\1" * 8))), "failure", None)
        # "Error" is the kind of an exception that the worker did not expect.
        assert failure is None or (failure.kind != "Error" and len(failure.message) < 2000), (failure, message)
