"""Keeps docs/protocol.md equal to the code. `scripts/test -k protocol_page --write-docs` updates its tables.

A table's last column is prose where its heading says so. That is kept, and a new row starts with its docstring.
"""

import inspect
import re
import types
from pathlib import Path
from typing import get_args, get_origin, get_type_hints

from tensorbroker_protocol import errors
from tensorbroker_protocol.messages import compute, control, objects
from tensorbroker_protocol.ops import dtypes
from tensorbroker_protocol.ops.elementwise import ELEMENTWISE
from tensorbroker_protocol.ops.routines import DECOMPOSITIONS
from tensorbroker_protocol.ops.rules import OPS
from tensorbroker_protocol.records import Record
from tensorbroker_protocol.version import VERSION

PAGE = Path(__file__).parents[2] / "docs" / "protocol.md"
TABLE = re.compile(r"^<!-- generated: (.+) -->\n((?:\|.*\n)*)", re.MULTILINE)
CODECS = {
    "to broker": control.TO_BROKER,
    "from broker": control.FROM_BROKER,
    "to worker": compute.TO_WORKER,
    "from worker": compute.FROM_WORKER,
    "to store": objects.TO_STORE,
    "from store": objects.FROM_STORE,
}
FOR_WORKERS = {"Register", "Grant", "Granted", "Revoke", "Alive", "Drain", "MayRead", "GiveWay"}
FOR_HOSTS = {"Join", "Joined", "Start", "Started", "Kill", "Exited", "Present"}
CONSTANTS = (
    "INLINE_BYTES CHUNK_BYTES CREDIT_BYTES REQUEST_COST CALL_COST MAX_HANDLES PACKET_BYTES ANSWER_PACKET_BYTES"
    " MAX_STREAMS MAX_CONTEXT"
)
KINDS = {"bool": dtypes.BOOL, "integers": dtypes.INTEGERS, "floats": dtypes.REAL_FLOATS, "complex": dtypes.COMPLEX}
RESULTS = {
    "same": "the same",
    "bool": "`bool`",
    "real": "the same, or its real part's",
    "float32": "`float32`",
}


def type_name(annotation):
    if isinstance(annotation, types.UnionType):
        kinds = [kind for kind in get_args(annotation) if kind is not types.NoneType]
        return " or ".join(map(type_name, kinds)) + "?" * (types.NoneType in get_args(annotation))
    if get_origin(annotation) is tuple:
        return f"[{type_name(get_args(annotation)[0])}]"
    return "bin" if annotation is bytes else annotation.__name__


def literal(value):
    if isinstance(value, tuple | Record):
        # An empty array stands for a record whose fields all have defaults.
        return "[]" if value == type(value)() else f"[{', '.join(map(literal, value))}]"
    return "nil" if value is None else f'"{value}"' if isinstance(value, str) else str(value).lower()


def fields(record):
    hints, found = get_type_hints(record), inspect.signature(record).parameters
    defaults = {name: f" = {literal(p.default)}" for name, p in found.items() if p.default is not p.empty}
    return ", ".join(f"`{name}: {type_name(hints[name])}{defaults.get(name, '')}`" for name in found)


def is_record(kind):
    return get_origin(kind) is None and isinstance(kind, type) and issubclass(kind, tuple | Record)


def records_in(annotation):
    inner = get_type_hints(annotation).values() if is_record(annotation) else get_args(annotation)
    for item in inner:
        yield from [item] if is_record(item) else []
        yield from records_in(item)


def tagged(codec):
    return {record: tag for record, tag in codec.tags.items() if record.__name__ not in FOR_WORKERS | FOR_HOSTS}


def quoted(names):
    return " ".join(f"`{name}`" for name in names)


def with_prose(old, heading, rows):
    """`rows` are the cells before the prose, and what has the docstring. The first quoted cell names a row."""
    kept = {re.search(r"`\w+`", line)[0]: line.rsplit("|", 2)[1].strip() for line in old.splitlines()[2:]}
    table = [heading]
    for cells, source in rows:
        name = next(cell for cell in cells if cell.startswith("`"))
        doc = source.__doc__ or ""
        table.append(
            [*cells, kept.get(name, "" if doc.startswith(f"{name.strip('`')}(") else " ".join(doc.split()))]
        )
    return table


def elementwise():
    groups = {}
    for name, arity, accepts, gives in ELEMENTWISE.values():
        whole = [kind for kind, members in KINDS.items() if members <= accepts]
        rest = sorted(accepts.difference(*(KINDS[kind] for kind in whole)))
        groups.setdefault((str(arity), ", ".join(whole + rest), RESULTS[gives]), []).append(name)
    rows = [[quoted(groups[key]), *key] for key in sorted(groups)]
    return [["Ops", "Operands", "Dtypes", "Result's dtype"], *rows]


def table_of(name, old):
    match name:
        case "dtypes":
            names = sorted(dtypes.ALL)
            sizes = sorted(set(dtypes.ITEMSIZE.values()))
            rows = [[str(size), quoted(n for n in names if dtypes.ITEMSIZE[n] == size)] for size in sizes]
            return [["Bytes", "Dtypes"], *rows]
        case "parts":
            parts = {
                part: 0 for codec in CODECS.values() for record in tagged(codec) for part in records_in(record)
            }
            rows = [([f"`{part.__name__}`", fields(part)], part) for part in parts]
            return with_prose(old, ["Record", "Fields", "Meaning"], rows)
        case "constants":
            return [["Constant", "Value"], *([f"`{n}`", f"{getattr(compute, n):,}"] for n in CONSTANTS.split())]
        case "ops":
            own = {op: row for op, row in OPS.items() if op not in ELEMENTWISE and op not in DECOMPOSITIONS}
            rows = [([f"`{op}`", fields(row.attrs)], row.rule) for op, row in own.items()]
            return with_prose(old, ["Op", "Attributes", "Operands and result"], rows)
        case "elementwise":
            return elementwise()
        case "decompositions":
            rows = [
                [f"`{op}`", "m = n" if square else "", " ".join(f"({', '.join(shape)})" for shape in parts(*"mnk"))]
                for op, square, parts in DECOMPOSITIONS.values()
            ]
            return [["Op", "Needs", "Results"], *rows]
    rows = [([str(tag), f"`{r.__name__}`", fields(r)], r) for r, tag in tagged(CODECS[name]).items()]
    return with_prose(old, ["Tag", "Record", "Fields", "Meaning"], rows)


def regenerate(match):
    heading, *rows = table_of(*match.groups())
    lines = [f"| {' | '.join(cells)} |\n" for cells in (heading, ["---"] * len(heading), *rows)]
    return f"<!-- generated: {match[1]} -->\n{''.join(lines)}"


def test_the_protocol_page_has_every_record_and_op_as_the_code_does(request):
    updated = TABLE.sub(regenerate, PAGE.read_text())
    if request.config.getoption("--write-docs"):
        PAGE.write_text(updated)
    assert PAGE.read_text() == updated, "run: scripts/test -k protocol_page --write-docs"
    tables = {*CODECS, "dtypes", "parts", "constants", "ops", "elementwise", "decompositions"}
    assert {name for name, _ in TABLE.findall(updated)} == tables
    assert f"This is version {VERSION}," in updated
    # Those that are left out never leave a client.
    assert [kind for kind in errors._KINDS if f"`{kind}`" not in updated] == ["Blamed", "Disposed"]
