"""Tunes glibc's allocator, which would otherwise keep much of the memory that long replies once used."""

import asyncio
import ctypes

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGE_BLOCK_BYTES = 4 << 20


def return_large_blocks() -> None:
    """Return large blocks to the OS when freed. By default each thread's arena keeps its largest one."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "mallopt"):
        libc.mallopt(_M_MMAP_THRESHOLD, _LARGE_BLOCK_BYTES)
        # With a lower threshold, each audit would page its memory in again.
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * _LARGE_BLOCK_BYTES)


def trim_heap_regularly() -> None:
    """Return freed memory to the OS every 2 s. Audits in a burst reuse it, and it is released afterwards."""
    return_large_blocks()
    libc = ctypes.CDLL(None)

    def trim() -> None:
        libc.malloc_trim(0)
        asyncio.get_running_loop().call_later(2, trim)

    if hasattr(libc, "malloc_trim"):
        trim()
