"""Makes the table in docs/arrays.md by running each function. `scripts/test -k table --write-docs` updates it."""

import re
from pathlib import Path

import numpy as np
import pytest

import tensorbroker as tb
from support.catalogue import CALLS, operand, results_of
from tensorbroker_protocol.ops.elementwise import ELEMENTWISE

PAGE = Path(__file__).parents[2] / "docs" / "arrays.md"
DTYPES = ["int32", "float16", "float32", "float64", "complex64"]


def layer(name, arguments):
    return lambda xp, x: getattr(tb.nn, name)(*arguments(x))


def calls():
    for name, row in ELEMENTWISE.items():
        if name in tb.__all__ and name != "where":
            yield name, lambda xp, x, row=row: getattr(tb, row.name)(*[x, abs(x)][: row.arity])
    yield from CALLS.items()
    yield "topk", lambda xp, x: tb.topk(x, 2)
    special = {
        "attention": lambda x: (x, x, x),
        "conv1d": lambda x: (x, x[None]),
        "conv2d": lambda x: (x[None], x[None, None]),
        "conv_transpose1d": lambda x: (x, x[:, None]),
        "conv_transpose2d": lambda x: (x[None], x[None, None]),
        "cross_entropy": lambda x: (x, np.arange(4)),
    }
    for name in tb.nn.__all__:
        plain = (lambda x: (x, 2)) if "pool" in name or name == "group_norm" else (lambda x: (x,))
        yield f"nn.{name}", layer(name, special.get(name, plain))
    yield "random.integers", lambda xp, x: tb.random.integers(9, size=5, dtype=x.dtype)
    yield "random.normal", lambda xp, x: tb.random.normal(size=5, dtype=x.dtype)
    yield "random.permutation", lambda xp, x: tb.random.permutation(x)
    yield "random.uniform", lambda xp, x: tb.random.uniform(size=5, dtype=x.dtype)


def place(client, function, dtype):
    before = client.stats().fallbacks
    try:
        tb.eval([result.copy() for result in results_of(function(tb, tb.asarray(operand(dtype))[::-1]))])
    except TypeError:
        return "-"
    except np.linalg.LinAlgError:
        return "CPU"
    return "GPU" if client.stats().fallbacks == before else "CPU"


@pytest.mark.filterwarnings("ignore::tensorbroker.FallbackWarning")
def test_the_table_says_what_runs_where(wgsl, request):
    groups = {}
    for name, function in calls():
        groups.setdefault(tuple(place(wgsl, function, dtype) for dtype in DTYPES), []).append(name)
    rows = [["Functions", "integers", *DTYPES[1:-1], "complex"], ["---"] * 6]
    rows += [[" ".join(f"`{name}`" for name in sorted(groups[key])), *key] for key in sorted(groups, reverse=True)]
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    updated = re.sub(r"^\| Functions \|.*\n(\|.*\n)*", table, PAGE.read_text(), flags=re.MULTILINE)
    if request.config.getoption("--write-docs"):
        PAGE.write_text(updated)
    assert table in PAGE.read_text()
