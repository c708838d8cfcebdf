"""Byte counts: as people type them, as people read them, and rounded for reuse."""

import re
from numbers import Integral

_SIZE = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(i?))?(b|bytes?)?", re.IGNORECASE)


def parse_size(size: int | float | str) -> int:
    """Bytes from a number or a text. "2GB" is decimal; "2GiB" and a bare "2G" are binary."""
    count = 0
    if isinstance(size, str):
        if match := _SIZE.fullmatch(size.strip().replace("_", "")):
            number, prefix, binary, unit = match.groups()
            base = 1000 if unit and not binary else 1024
            count = int(min(2**63, float(number) * base ** ("kmgt".index(prefix.lower()) + 1 if prefix else 0)))
    elif not isinstance(size, bool) and (
        isinstance(size, Integral) or (isinstance(size, float) and size.is_integer())
    ):
        count = int(size)
    if not 0 < count < 2**63:
        raise ValueError(f'{size!r:.40} is not a size: give a positive number of bytes, or a text like "512MiB"')
    return count


def format_size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} TiB"


def size_class(count: int) -> int:
    """Round up by at most an eighth, so that blocks of nearly one size can stand in for each other."""
    step = max(256, 1 << max(0, count.bit_length() - 4))
    return max(1, -(-count // step)) * step
