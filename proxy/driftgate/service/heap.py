"""Tunes glibc's allocator to the auditor, which takes and frees megabytes for each audit."""

import asyncio
import ctypes


def tend_heap() -> None:
    """Keep freed memory from one audit to the next, but not from one burst of audits to the next."""
    # glibc keeps twice the largest block yet freed. With less, each audit faults its megabytes in again.
    bytes(4 << 20)
    libc = ctypes.CDLL(None)

    def trim() -> None:
        """Without it, memory stands at the highest burst so far."""
        libc.malloc_trim(0)
        asyncio.get_running_loop().call_later(2, trim)

    if hasattr(libc, "malloc_trim"):
        trim()
