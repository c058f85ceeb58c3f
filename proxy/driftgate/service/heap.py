"""Tunes glibc's allocator, which would otherwise keep much of what long replies once took."""

import asyncio
import ctypes

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGE_BLOCK_BYTES = 4 << 20


def return_large_blocks() -> None:
    """Give a large block back as it is freed. By default each thread's arena keeps the largest it has had."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "mallopt"):
        libc.mallopt(_M_MMAP_THRESHOLD, _LARGE_BLOCK_BYTES)
        # With less, each audit faults its megabytes in again.
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * _LARGE_BLOCK_BYTES)


def tend_heap() -> None:
    """Keep freed memory from one audit to the next, but not from one burst of audits to the next."""
    return_large_blocks()
    libc = ctypes.CDLL(None)

    def trim() -> None:
        """Without it, memory stands at the highest burst so far."""
        libc.malloc_trim(0)
        asyncio.get_running_loop().call_later(2, trim)

    if hasattr(libc, "malloc_trim"):
        trim()
