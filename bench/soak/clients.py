"""The ways in which a client behaves."""

import asyncio
import random
import time
from contextlib import closing, suppress

import aiohttp

from bench.soak.connection import PATIENCE_SECONDS, Connection, Got
from bench.soak.findings import Check
from bench.soak.judge import judge_reply
from bench.soak.orders import HANGING, PROMPTLY_BROKEN, SOUND, SURPLUS, Order
from bench.soak.proxy import SILENCE_SECONDS
from bench.soak.servers import CLOSE_CODE, Candidate

_FAULTS = ("none",) * 150 + (*SOUND, *SURPLUS, *PROMPTLY_BROKEN) * 6 + HANGING
"""The faults that make a client wait are the rarest, or the clients would do little else."""
_STAGES = ("in_head", "in_body", "unanswered", "in_reply", "at_end")


class Client:
    def __init__(self, name: str, seed: int, port: int, candidate: Candidate) -> None:
        self._name = name
        self._rng = random.Random(f"{seed} {name}")
        self._port = port
        self._candidate = candidate
        self._findings = candidate.findings

    async def run(self, stop: asyncio.Event) -> None:
        weights = {
            self.keep_alive: 40,
            self.pipeline: 15,
            self.abort: 35,
            self.websocket: 8,
            self.slow_read: 1,
        }
        while not stop.is_set():
            (act,) = self._rng.choices(list(weights), list(weights.values()))
            self._findings.done["Clients"][act.__name__] += 1
            await act()

    async def keep_alive(self) -> None:
        with closing(Connection(self._port)) as connection:
            for order in [self._order(_FAULTS) for _ in range(self._rng.randint(1, 6))]:
                began = time.monotonic()
                await connection.send(order.request)
                got = await self._receive(connection, order, began)
                if not got.complete or got.headers.get(b"connection") == b"close":
                    return

    async def pipeline(self) -> None:
        orders, began = [self._order(SOUND) for _ in range(self._rng.randint(2, 5))], time.monotonic()
        with closing(Connection(self._port)) as connection:
            await connection.send(b"".join(order.request for order in orders))
            for order in orders:
                if not (await self._receive(connection, order, began)).complete:
                    break
        for order in orders:
            order.excused |= self._candidate.was_down(began)

    async def slow_read(self) -> None:
        """More than the sockets hold. A reader that stops for the proxy's whole timeout may be cut off."""
        order, began = self._order(), time.monotonic()
        order.padding = (6 << 20) // order.tokens
        with closing(Connection(self._port, small_buffer=True)) as connection:
            await connection.send(order.request)
            await self._receive(connection, order, began, self._rng.choice([0.2, 1, SILENCE_SECONDS + 0.5]))

    async def abort(self) -> None:
        stage, connection = self._rng.choice(_STAGES), Connection(self._port)
        self._findings.done["Aborts"][stage] += 1
        order = self._order(("none", "silent", "refuses_fields") if stage == "unanswered" else ("none",))
        order.excused, began = True, time.monotonic()
        await connection.send(order.request[: {"in_head": 40, "in_body": -10}.get(stage)])
        if stage in ("in_reply", "at_end"):
            got, size = Got(), len(b"".join(order.pieces()))
            await connection.receive(got, up_to=size if stage == "at_end" else self._rng.randrange(1, size))
            if got.status != 502 or not self._candidate.was_down(began):  # half a refusal cannot be judged
                judge_reply(self._findings, order, got)
        else:
            await asyncio.sleep(self._rng.choice([0, 0.002, 0.02]))
        connection.close(reset=self._rng.random() < 0.5)

    async def websocket(self) -> None:
        nonce, began = Order.draw(self._rng, self._name).nonce, time.monotonic()
        noise = self._rng.randbytes(self._rng.choice([0, 200, 70_000]))
        sent: list[str | bytes] = [f"{nonce} é語", nonce.encode() + noise]
        echoed, ending = [], None
        with suppress(aiohttp.ClientError, OSError):
            async with (
                asyncio.timeout(PATIENCE_SECONDS),
                aiohttp.ClientSession() as session,
                session.ws_connect(f"http://127.0.0.1:{self._port}/v1/realtime", protocols=["soak"]) as peer,
            ):
                for each in [*sent, "bye"]:
                    await (peer.send_str(each) if isinstance(each, str) else peer.send_bytes(each))
                async for message in peer:
                    if message.type is not aiohttp.WSMsgType.ERROR:
                        echoed.append(message.data)
                ending = peer.protocol, peer.close_code
        self._findings.expect(
            Check.INTACT, echoed == sent[: len(echoed)], nonce, "its WebSocket's echo differs"
        )
        served = (echoed, ending) == (sent, ("soak", CLOSE_CODE)) or self._candidate.was_down(began)
        self._findings.expect(Check.SERVED, served, nonce, f"its WebSocket: {len(echoed)} echoes, {ending}")

    async def held_stream(self, got: Got) -> None:
        """A stream that stays open until the candidate is released."""
        order = self._order()
        order.streamed = order.held = True
        with closing(Connection(self._port)) as connection:
            await connection.send(order.request)
            await connection.receive(got)
        self._findings.expect(Check.DRAINED, got.complete, order.nonce, f"an open stream got {got}")
        order.excused = True
        judge_reply(self._findings, order, got)

    def _order(self, faults: tuple[str, ...] = ("none",)) -> Order:
        order = Order.draw(self._rng, self._name, faults)
        self._candidate.orders[order.nonce] = order
        return order

    async def _receive(self, connection: Connection, order: Order, began: float, stall: float = 0) -> Got:
        await connection.receive(got := Got(), stall=stall)
        order.excused = stall > SILENCE_SECONDS or self._candidate.was_down(began)
        self._findings.done["Candidate's faults"][order.fault] += 1
        judge_reply(self._findings, order, got)
        return got
