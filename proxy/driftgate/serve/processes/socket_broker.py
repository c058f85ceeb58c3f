"""Connects one process to another, even to a process that is started later."""

import socket


class SocketBroker:
    """A socket pair that every child inherits. `connect` sends one end of a new pair to `accept`."""

    def __init__(self) -> None:
        self._sender, self.listener = socket.socketpair(type=socket.SOCK_DGRAM)
        self._sender.setblocking(False)

    def connect(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self._sender, [b"."], [theirs.fileno()])
        return ours

    def accept(self) -> socket.socket | None:
        """Call when `listener` is readable. None if this process is out of descriptors."""
        _, descriptors, _, _ = socket.recv_fds(self.listener, 1, 1)
        return socket.socket(fileno=descriptors[0]) if descriptors else None
