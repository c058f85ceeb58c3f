"""A candidate, its honest twin and a proxy: what each client gets, and what the audit makes of it."""

import asyncio
from dataclasses import dataclass
from typing import NamedTuple

from tests.promotion.clients import ask
from tests.promotion.kinds import KINDS


class Cell(NamedTuple):
    kind: str
    stream: bool

    def __str__(self):
        return self.kind + "/stream" * self.stream


CELLS = [Cell(kind, stream) for kind in KINDS for stream in (False, True)]

_honest_replies = {}
"""They are the same in every test, so each is asked for once."""


@dataclass
class Rig:
    candidate: object
    honest: object
    """Also the reference."""
    proxies: dict
    """By whether `--reference-max-tokens` is lowered."""
    common: dict
    """Fields that every request has."""

    def __post_init__(self):
        self._session = self.proxies[False].client
        self._sent = dict.fromkeys(self.proxies, 0)

    async def _ask(self, server, cell, number):
        request = KINDS[cell.kind].request(number, cell.stream, self.common)
        return await ask(self._session, server.url, request, f"{cell}/{number}")

    async def expected(self, cell, number):
        key = self.honest.engine.config, *self.common.items(), cell, number
        if key not in _honest_replies:
            _honest_replies[key] = await self._ask(self.honest, cell, number)
        return _honest_replies[key]

    async def differs(self, server, cell, number):
        return await self._ask(server, cell, number) != await self.expected(cell, number)

    async def changed(self, requests):
        """Those of the requests, each a cell and a number, whose clients the candidate treats differently."""
        differ = await asyncio.gather(*(self.differs(self.candidate, *request) for request in requests))
        return [request for request, differs in zip(requests, differ, strict=True) if differs]

    async def audit(self, requests):
        """For each request, whether its client got another reply than the honest one, and its record."""
        low = [KINDS[cell.kind].low_limit for cell, _ in requests]
        differ = await asyncio.gather(
            *(self.differs(self.proxies[key], *request) for key, request in zip(low, requests, strict=True))
        )
        records = {}
        for key in set(low):
            self._sent[key] += low.count(key)
            records |= {
                record.request_id: record for record in await self.proxies[key].records(self._sent[key])
            }
        return {
            (cell, number): (differs, records[f"{cell}/{number}"])
            for (cell, number), differs in zip(requests, differ, strict=True)
        }
