"""The mock's second process. It takes over connections that ask for huge replies, so that none is built
where other streams are paced."""

import itertools
import os
import socket
import threading
from contextlib import suppress

import msgspec

from bench.relay import dialect

LEAST_TOKENS = 5_000
_EVENTS_PER_WRITE = 64


def start() -> socket.socket:
    """Fork it, and return the channel to it. It ends when the channel closes."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    if os.fork():
        theirs.close()
        return ours
    ours.close()
    while True:
        request, descriptors, *_ = socket.recv_fds(theirs, 1 << 16, 1)
        if not request:
            os._exit(0)
        threading.Thread(
            target=_answer, args=(msgspec.json.decode(request), *descriptors), daemon=True
        ).start()


def hand_over(channel: socket.socket, request: bytes, descriptor: int) -> None:
    socket.send_fds(channel, [request], [descriptor])


def _answer(body: dialect.Json, descriptor: int) -> None:
    """As fast as the peer reads, and no faster."""
    writes = dialect.stream(body) if body.get("stream") else iter([dialect.whole(dialect.chat(body))])
    with socket.socket(fileno=descriptor) as peer, suppress(ConnectionError):
        peer.setblocking(True)
        peer.sendall(dialect.closing(next(writes)))
        while data := b"".join(itertools.islice(writes, _EVENTS_PER_WRITE)):
            peer.sendall(data)
