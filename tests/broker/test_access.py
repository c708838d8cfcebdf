"""The allow-list's format."""

import pytest

from tensorbroker_broker.access import Access, Caller, parse
from tensorbroker_protocol.messages.control import Principal

A, B = "tbpub-" + "0a" * 32, "tbpub-" + "0b" * 32


def test_lines_are_taken_as_people_type_them():
    text = f"# the team\r\n\r\n Client\talice@lab  {A}  Memory-Limit = 2 gb weight=3 # ours\r\nworker rack {B}"
    assert list(parse(text).values()) == [
        Caller("client", Principal(b"\x0a" * 32, "alice@lab", 2 * 10**9, 3)),
        Caller("worker", Principal(b"\x0b" * 32, "rack", None, 1)),
    ]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (f"opertor bob {B}", "Did you mean operator"),
        (f"client {B}", "expected ROLE NAME KEY"),
        (f"client (pool) {B}", "expected ROLE NAME KEY"),
        (f"client bob {B.replace('pub', 'sec')}", "is a secret key"),
        (f"client bob {B} memory_limt=1G", "Did you mean memory_limit"),
        (f"client bob {B} 2GiB", "must be settings"),
        (f"client bob {B} weight=0", "not a positive number"),
        (f"operator bob {A}", "an earlier line"),
        (f"client alice {B}", "an earlier line"),
    ],
)
def test_a_mistake_is_named_with_its_line(line, cause):
    with pytest.raises(ValueError, match=f"^line 2: .*{cause}"):
        parse(f"client alice {A}\n{line}\n")


def test_a_list_that_is_half_saved_or_missing_revokes_no_one(tmp_path):
    path = tmp_path / "allowed"
    path.write_text(whole := f"client alice {A}\nclient bob {B}\n", "utf-8-sig")
    access = Access(bytes(range(32)), path)
    for change in (lambda: path.write_text(""), path.unlink, lambda: path.write_text(whole)):
        change()
        assert access.reload() == set()
    path.write_text(f"client alice {A} weight=2\nworker bob {B}\n")
    assert [access.reload(), access.reload()] == [set(), {b"\x0b" * 32}]
