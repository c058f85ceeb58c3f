"""The queue of sequences, and the loop that feeds it to the compute thread."""

import asyncio
import logging
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import NamedTuple

from driftgate.lab import smollm2, tiny
from driftgate.lab.adapter import with_adapter
from driftgate.lab.checkpoint import Checkpoint
from driftgate.lab.config import Faults, LabConfig
from driftgate.lab.llama import Llama
from driftgate.lab.runner import Runner
from driftgate.lab.sequence import Job, Output, Sequence

LOADERS = {"tiny": tiny.load, "smollm2": smollm2.load}
MAX_BATCH = 32

log = logging.getLogger(__name__)


class EngineError(Exception):
    """A step failed, and with it every request in the batch."""


class Ticket(NamedTuple):
    runner: Runner
    outbox: asyncio.Queue[Output | EngineError]


class Engine:
    def __init__(self, config: LabConfig) -> None:
        self.config = config
        self.checkpoint = LOADERS[config.model]()
        self.requests = 0
        """Generation and scoring requests accepted so far."""
        self._faults = config.faults
        self._runners = self._new_runners(config.faults)
        self._queue: dict[Sequence, Ticket] = {}
        self._wake = asyncio.Event()

    @property
    def faults(self) -> Faults:
        """Assign to change the faults. Requests already accepted keep those that they began with."""
        return self._faults

    @faults.setter
    def faults(self, faults: Faults) -> None:
        if faults.forward_pass != self._faults.forward_pass:
            self._runners = self._new_runners(faults)
        self._faults = faults

    @property
    def active(self) -> int:
        """Sequences running or waiting."""
        return len(self._queue)

    async def generate(self, jobs: list[Job], adapter: str | None = None) -> AsyncGenerator[Output]:
        """Yield the tokens of one request's choices as they come. Closing the generator cancels the rest."""
        ticket = Ticket(self._runners[None if self._faults.wrong_adapter else adapter], asyncio.Queue())
        tokenizer, model = self.checkpoint.tokenizer, ticket.runner.model
        sequences = [
            Sequence(
                index,
                job,
                tokenizer,
                model.new_cache(),
                self._faults,
                self.requests,
                self.config.model == "tiny",
            )
            for index, job in enumerate(jobs)
        ]
        self.requests += 1
        self._queue.update(dict.fromkeys(sequences, ticket))
        self._wake.set()
        try:
            unfinished = len(sequences)
            while unfinished:
                output = await ticket.outbox.get()
                if isinstance(output, EngineError):
                    raise output
                unfinished -= output.finish_reason is not None
                yield output
        finally:
            for sequence in sequences:
                self._queue.pop(sequence, None)

    async def run(self) -> None:
        """Compute until cancelled."""
        with ThreadPoolExecutor(1, thread_name_prefix="lab") as thread:
            while True:
                await self._wake.wait()
                self._wake.clear()
                while self._queue:
                    batches: dict[Runner, list[Sequence]] = {}
                    for sequence, ticket in islice(self._queue.items(), MAX_BATCH):
                        batches.setdefault(ticket.runner, []).append(sequence)
                    for runner, batch in batches.items():
                        await self._step(thread, runner, batch)

    async def _step(self, thread: ThreadPoolExecutor, runner: Runner, batch: list[Sequence]) -> None:
        results: list[tuple[Sequence, Output | EngineError]] = []
        try:
            results.extend(await asyncio.wrap_future(thread.submit(runner.step, batch)))
        except Exception as error:
            log.exception("a step of the lab's engine failed")
            results = [(sequence, EngineError(repr(error))) for sequence in batch]
        for sequence, result in results:
            if ticket := self._queue.get(sequence):
                ticket.outbox.put_nowait(result)
                if isinstance(result, EngineError) or result.finish_reason:
                    del self._queue[sequence]

    def _new_runners(self, faults: Faults) -> dict[str | None, Runner]:
        """A runner for the base model (key None) and one for any adapter, each with its own prefix cache."""
        config = self.config
        checkpoints: dict[str | None, Checkpoint] = {None: self.checkpoint}
        if config.adapter is not None:
            checkpoints[config.adapter] = with_adapter(self.checkpoint, config.adapter)
        return {
            adapter: Runner(Llama(checkpoint, config.dtype, faults), config.speculative)
            for adapter, checkpoint in checkpoints.items()
        }
