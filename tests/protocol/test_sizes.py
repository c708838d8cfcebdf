import numpy as np
import pytest

from tensorbroker_protocol.host.sizes import format_size, parse_size, size_class


@pytest.mark.parametrize(
    ("text", "count"),
    [
        *[("2GiB", 2**31), ("2 gb", 2 * 10**9), ("512M", 2**29), (" 1.5 kib ", 1536), ("1_000", 1000)],
        *[("64 bytes", 64), (4096, 4096), (np.int64(7), 7), (2e9, 2 * 10**9)],
    ],
)
def test_sizes_as_people_type_them(text, count):
    assert parse_size(text) == count


@pytest.mark.parametrize(
    "text", ["", "lots", "-1G", "0", "1,5G", "2 GiBs", True, 0.5, float("inf"), None, "9" * 400]
)
def test_other_texts_are_refused(text):
    with pytest.raises(ValueError, match="is not a size"):
        parse_size(text)


def test_sizes_as_people_read_them():
    assert [format_size(n) for n in (12, 1536, 2**26, 2**41)] == ["12 B", "1.5 KiB", "64 MiB", "2 TiB"]


def test_size_classes_waste_at_most_an_eighth():
    for count in (0, 1, 256, 257, 5000, 2**20, 2**20 + 1, 3 * 10**9):
        assert max(count, 1) <= size_class(count) <= max(count * 9 / 8, count + 256)
