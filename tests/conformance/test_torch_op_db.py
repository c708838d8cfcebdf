"""PyTorch's own samples of its ops, each exported and compared with what PyTorch gives. None may be wrong.

`scripts/test --long -k op_db -s -n 0` prints the counts.
"""

import warnings
from collections import Counter
from itertools import islice

import numpy as np
import pytest

import tensorbroker as tb
from tensorbroker._models.aten.ops import TABLE
from tensorbroker._models.graph import all_nodes

torch = pytest.importorskip("torch")
pytree = pytest.importorskip("torch.utils._pytree")

from support.modules import as_array  # noqa: E402

SAMPLES = 24  # of each op in each dtype, spread evenly
DTYPES = {"float32": 1e-4, "int64": 1e-4, "bool": 1e-4, "float16": 2e-2, "bfloat16": 1e-1, "complex64": 1e-3}
HALVES = (torch.float16, torch.bfloat16)
# In the last case, PyTorch's own rounding to 16 bits inside the op is all that differs. It is no pass.
FINE = ("passed", "refused", "as in float32")
# Their values are arbitrary.
UNDEFINED = ("empty", "new_empty", "resize")


class Calls(torch.nn.Module):
    """Each sample's tensors are inputs, and its other arguments are constants."""

    def __init__(self, function, samples):
        super().__init__()
        self.function = function
        self.leaves, self.nesting = pytree.tree_flatten([(s.input, s.args, s.kwargs) for s in samples])
        self.places = [n for n, leaf in enumerate(self.leaves) if isinstance(leaf, torch.Tensor)]

    def inputs(self):
        return tuple([self.leaves[n].detach().clone() for n in self.places])

    def forward(self, *tensors):
        leaves = list(self.leaves)
        for place, tensor in zip(self.places, tensors):
            leaves[place] = tensor
        calls = pytree.tree_unflatten(leaves, self.nesting)
        return pytree.tree_leaves([self.function(first, *rest, **named) for first, rest, named in calls])


def difference(ours, expected, tolerance):
    if (ours.shape, ours.dtype) != (expected.shape, expected.dtype):
        return f"{ours.dtype}{ours.shape} for {expected.dtype}{expected.shape}"
    if expected.dtype.kind not in "fc":
        return None if np.array_equal(ours, expected) else f"{ours.ravel()[:8]} for {expected.ravel()[:8]}"
    scale = float(abs(expected[np.isfinite(expected)]).max(initial=1))
    wrong = ~np.isclose(ours, expected, tolerance, tolerance / 4 * scale, equal_nan=True)
    return f"{ours[wrong][:4]} for {expected[wrong][:4]}" if wrong.any() else None


def verdict(info, samples, tolerance, rows):
    """Of all the samples together: one of `FINE`, or what is wrong."""
    module = Calls(info.op, samples)
    inputs = module.inputs()
    try:
        expected = [as_array(x) for x in module(*module.inputs()) if x is not None]
    except Exception:
        return "refused"  # by PyTorch itself, or NumPy has no such array
    try:
        model = tb.torch.load(module, inputs)
    except tb.Unsupported:
        return "refused"
    used = {node.op for node in all_nodes(model._blueprint.graph)}
    results = model(*map(as_array, inputs))
    results = [x.numpy() for x in (results if type(results) is tuple else [results])]
    if info.name.startswith(UNDEFINED) or any(op.startswith("aten.rand") for op in used):
        results, expected = ([np.zeros_like(x) for x in side] for side in (results, expected))
    if info.name == "topk":  # which of equal values it takes is not defined
        results, expected = results[::2], expected[::2]
    wrong = [why for pair in zip(results, expected, strict=True) if (why := difference(*pair, tolerance))]
    if wrong and any(x.dtype in HALVES for x in inputs):
        precise = module(*[x.float() if x.dtype in HALVES else x for x in inputs])
        if not any(difference(x, as_array(y).astype(x.dtype), tolerance) for x, y in zip(results, precise)):
            return "as in float32"
    rows |= set() if wrong else used
    return wrong[0] if wrong else "passed"


def verdicts(info, samples, tolerance, rows):
    """One export serves all samples, unless one of them does not pass."""

    def tried(chosen):
        try:
            return verdict(info, chosen, tolerance, rows)
        except Exception as error:
            # PyTorch's export bounds a broadcast selection too tightly, and its own program fails that check too.
            if info.name == "masked_select" and "Runtime assertion failed" in str(error):
                return "refused"
            return f"raised {error!r:.300}"

    if (whole := tried(samples)) == "passed":
        return [whole] * len(samples)
    found = []
    for sample in samples:
        if found[:2] == ["refused"] * 2:
            return ["refused"] * len(samples)
        own = tried([sample])
        found.append(own if own in FINE else f"{own}, of {sample.summary():.250}")
    return found


def entries(dtype):
    from torch.testing._internal.common_methods_invocations import op_db

    for info in op_db:
        if info.supports_dtype(getattr(torch, dtype), "cpu"):
            torch.manual_seed(0)
            samples = list(islice(info.sample_inputs("cpu", getattr(torch, dtype)), 40 * SAMPLES))
            for sample in samples if info.name in ("argsort", "sort") else ():
                # Otherwise the order of equal values is not defined.
                sample.kwargs |= dict(zip(["dim", "descending"], sample.args), stable=True)
                sample.args = ()
            if samples:
                yield info, samples[:: -(-len(samples) // SAMPLES)]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.long_only
def test_no_sample_of_op_db_is_wrong(cpu, dtype):
    ops, samples, wrong, rows = Counter(), Counter(), [], set()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for info, chosen in entries(dtype):
            found = verdicts(info, chosen, DTYPES[dtype], rows)
            kinds = [own if own in FINE else "wrong" for own in found]
            samples.update(kinds)
            ops[" and ".join(sorted(set(kinds)))] += 1
            wrong += [f"{info.full_name}: {own}" for own, kind in zip(found, kinds) if kind == "wrong"]
    print(f"\n{dtype}: ops {dict(ops)}; samples {dict(samples)}; {len(rows)} of the table's {len(TABLE)} rows")
    assert samples["passed"] and not wrong, "\n".join(wrong)
