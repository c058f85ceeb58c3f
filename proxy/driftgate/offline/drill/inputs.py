"""A drill's requests in place of a log. They use no engine's own fields, so any server can be sent them."""

import random
from collections.abc import Iterator
from dataclasses import replace

from driftgate.core.config import ConfigError
from driftgate.core.evidence import AuditError
from driftgate.engines import Server
from driftgate.offline.drill.kinds import kinds_for
from driftgate.offline.drill.target import plain_target
from driftgate.offline.logs import Entry, Inputs
from driftgate.offline.logs.record import LoggedRequest

ROUNDS = 8
"""Each round has every kind of request once, so that `--limit` thins all the kinds evenly."""
_LONGEST_CONTEXT = 32_768
"""A recording of these requests may become a baseline, whose prompts are sent to a live candidate. Longer
prompts would cost that server too much."""


class _DrillInputs(Inputs):
    def __init__(self, requests: list[tuple[str, LoggedRequest]], limit: int | None) -> None:
        super().__init__([])
        self.names, self._requests = "the drill's requests", requests[:limit]

    def __iter__(self) -> Iterator[Entry]:
        for source, request in self._requests:
            self.requests += 1
            yield Entry(source, request, self.requests / len(self._requests))


async def drill_inputs(server: Server, model: str | None, limit: int | None) -> Inputs:
    """The requests depend only on the server's tokeniser, models and context length. This closes `server`."""
    try:
        target = await plain_target(await server.require(), model)
    except AuditError as error:
        raise ConfigError(error.detail) from error
    finally:
        await server.close()
    kinds = kinds_for(replace(target, context=min(target.context, _LONGEST_CONTEXT)), up_to_context=False)
    requests = [
        (f"{kind.name} #{number}", LoggedRequest(0, kind.api, body, None))
        for number in range(1, ROUNDS + 1)
        for kind in kinds
        for body in kind.requests(
            random.Random(f"{kind.name} {number}"), target.models[0], stream=number % 2 == 0
        )
    ]
    return _DrillInputs(requests, limit)
