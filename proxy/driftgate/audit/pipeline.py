"""The queue and the workers that every audit goes through: live, replayed or compared."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

from driftgate.core.evidence import Reason, Unauditable
from driftgate.engines.tasks import cancel_all

Job = TypeVar("Job")


class Pipeline(Generic[Job]):
    """Each job is passed to `examine`, and then exactly once to `end`, with what `examine` raised.

    A job that is unfinished when the pipeline stops ends with the reason `shutdown`.
    """

    def __init__(
        self, examine: Callable[[Job], Awaitable[None]], end: Callable[[Job, Exception | None], None]
    ) -> None:
        self._examine, self._end = examine, end
        self._queue: asyncio.Queue[Job] = asyncio.Queue()
        self._workers: list[asyncio.Task[None]] = []

    @property
    def waiting(self) -> int:
        return self._queue.qsize()

    def start(self, workers: int) -> None:
        self._workers = [asyncio.create_task(self._work()) for _ in range(workers)]

    def put(self, job: Job) -> None:
        self._queue.put_nowait(job)

    async def emptied(self) -> None:
        await self._queue.join()

    async def finish(self) -> None:
        """Wait until every job has ended, or raise the first error that `end` raises."""
        emptied = asyncio.create_task(self.emptied())
        try:
            await asyncio.wait([emptied, *self._workers], return_when=asyncio.FIRST_COMPLETED)
        finally:
            emptied.cancel()
        for worker in filter(asyncio.Task.done, self._workers):
            worker.result()

    async def stop(self) -> None:
        await cancel_all(*self._workers)
        while not self._queue.empty():
            self._end(self._queue.get_nowait(), Unauditable(Reason.SHUTDOWN))

    async def _work(self) -> None:
        while True:
            job = await self._queue.get()
            why: Exception | None = Unauditable(Reason.SHUTDOWN)
            try:
                await self._examine(job)
                why = None
            except Exception as error:
                why = error
            finally:
                self._end(job, why)
                self._queue.task_done()
                del job, why  # an error's traceback would keep the parsed reply while this worker is idle
