"""Runs long work in a thread, and short work on the event loop, where it costs less than a thread would."""

import asyncio
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

MANY_TOKENS = 512
"""Work on more tokens than this counts as long."""


async def run_in_thread(long: bool, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    return await asyncio.to_thread(work, *args, **kwargs) if long else work(*args, **kwargs)
