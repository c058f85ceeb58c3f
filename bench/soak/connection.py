"""A client's connection. h11 reads the replies, since it is strict and shares no code with the proxy."""

import asyncio
import socket
import struct
from contextlib import suppress
from dataclasses import dataclass, field

import h11

PATIENCE_SECONDS = 20


@dataclass(slots=True)
class Got:
    status: int | None = None
    headers: dict[bytes, bytes] = field(default_factory=dict)
    body: bytearray = field(default_factory=bytearray)
    complete: bool = False
    hung: bool = False

    def __str__(self) -> str:
        ending = "hung" if self.hung else "complete" if self.complete else "cut off"
        return f"status {self.status}, {ending}, {len(self.body)} bytes ending {bytes(self.body[-120:])!r}"


class Connection:
    def __init__(self, port: int, small_buffer: bool = False) -> None:
        self._port = port
        self._connected = False
        self._unread = b""
        self._socket = socket.socket()
        self._socket.setblocking(False)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if small_buffer:
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)

    async def send(self, data: bytes) -> None:
        """A failure shows in the reply."""
        loop = asyncio.get_running_loop()
        with suppress(OSError):
            if not self._connected:
                await loop.sock_connect(self._socket, ("127.0.0.1", self._port))
                self._connected = True
            await loop.sock_sendall(self._socket, data)

    async def receive(self, got: Got, *, up_to: int | None = None, stall: float = 0) -> None:
        """One reply, or `up_to` bytes of its body. Reading stops after its head for `stall` seconds."""
        parser = h11.Connection(h11.CLIENT)
        parser.send(h11.Request(method="POST", target="/", headers=[("Host", "soak")]))
        if self._unread:
            parser.receive_data(self._unread)
        try:
            while not got.complete and (up_to is None or len(got.body) < up_to):
                event = parser.next_event()
                if event is h11.NEED_DATA:
                    async with asyncio.timeout(PATIENCE_SECONDS):
                        parser.receive_data(await asyncio.get_running_loop().sock_recv(self._socket, 1 << 16))
                elif isinstance(event, h11.Response):
                    got.status, got.headers = event.status_code, dict(event.headers)
                    await asyncio.sleep(stall)
                elif isinstance(event, h11.Data):
                    got.body += event.data
                elif isinstance(event, h11.EndOfMessage):
                    got.complete = True
                else:
                    break
        except TimeoutError:
            got.hung = True
        except (OSError, h11.RemoteProtocolError):
            pass
        self._unread = parser.trailing_data[0]

    def close(self, reset: bool = False) -> None:
        if reset:
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self._socket.close()
