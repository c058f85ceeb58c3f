"""Helpers for asyncio: running long work in a thread, and cancelling tasks."""

import asyncio
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

MANY_TOKENS = 512
"""Work on more tokens than this counts as long."""


async def run_in_thread(long: bool, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Run `work` in a thread if it is `long`. Short work runs on the event loop, which costs less."""
    return await asyncio.to_thread(work, *args, **kwargs) if long else work(*args, **kwargs)


async def cancel_all(*tasks: asyncio.Future[Any] | None) -> None:
    """Cancel the tasks that are not None, and wait for them to end. What they raise is dropped."""
    running = [task for task in tasks if task]
    for task in running:
        task.cancel()
    await asyncio.gather(*running, return_exceptions=True)
