"""CRC-32, from zlib-ng where it is installed: it is about three times as fast as the standard library's."""

import functools
import zlib

from torchward.findings.debug import debug

__all__ = ["crc32", "crc32_combine"]

# Polynomials over GF(2), with x**0 in the top bit, as the checksum itself has them.
_MODULUS = 0xEDB88320
_ONE = 1 << 31


def _multiply(a: int, b: int) -> int:
    product = 0
    for power in range(32):
        if a & (_ONE >> power):
            product ^= b
        b = (b >> 1) ^ (_MODULUS if b & 1 else 0)
    return product


@functools.lru_cache(maxsize=256)
def _shift(length: int) -> int:
    """Return x to the power of the number of bits in `length` bytes."""
    if length < 2:
        return _ONE >> (8 * length)
    half = _shift(length // 2)
    return _multiply(_multiply(half, half), _shift(length % 2))


def _combine(first: int, second: int, second_length: int, /) -> int:
    """Return the CRC of two concatenated pieces, from the CRC of each."""
    return _multiply(_shift(second_length), first) ^ second


try:
    from zlib_ng.zlib_ng import crc32, crc32_combine
except ImportError:
    debug("zlib-ng is not installed, so checksums use the slower zlib")
    crc32, crc32_combine = zlib.crc32, _combine
