"""Python's numbers, checks, branches and loops. Those that depend on data read it, so their model runs op by op."""

from collections.abc import Callable
from typing import Any

from tensorbroker._models.aten.numbers import FUNCTIONS
from tensorbroker._models.aten.table import Value, op
from tensorbroker._models.shared import functions as tb
from tensorbroker._models.shared.values import on_host

RETURN = "tensorbroker.return"  # the last node of each graph
Body = Callable[..., list[Value]]


def _add_number(name: str) -> None:
    op(name, prefix="number.")(lambda *operands: FUNCTIONS[name](*operands))


for _name in FUNCTIONS:
    _add_number(_name)

op(RETURN, "jumping", takes_complex=True, prefix="")(lambda *results: results)
op("sym_size.int", takes_complex=True)(lambda x, axis: x.shape[axis])
op("sym_numel", takes_complex=True)(lambda x: x.size)


@op("item _local_scalar_dense", "jumping")
def item(x: Value) -> Any:
    return on_host(x).item() if isinstance(x, tb.Tensor) else x


@op("_assert_scalar _assert_async _assert_async.msg", "jumping")
def check(condition: Any, message: str = "a check on its data failed") -> tuple[()]:
    if not item(condition):
        raise ValueError(message)
    return ()


@op("cond", "jumping", takes_complex=True, prefix="higher_order.")
def branch(condition: Any, if_true: Body, if_false: Body, operands: tuple[Any, ...]) -> list[Value]:
    return (if_true if item(condition) else if_false)(*operands)


@op("while_loop", "jumping", takes_complex=True, prefix="higher_order.")
def loop(goes_on: Body, step: Body, carried: Any, others: tuple[Any, ...]) -> Any:
    while item(goes_on(*carried, *others)[0]):
        carried = step(*carried, *others)
    return carried
