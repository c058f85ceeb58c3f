"""Keeping long work off the event loop, and short work on it: a thread's round trip costs more than most."""

import asyncio
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

MANY_TOKENS = 512


async def run_in_thread(long: bool, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    return await asyncio.to_thread(work, *args, **kwargs) if long else work(*args, **kwargs)
