"""How one child of the supervisor reaches another, even one that is started later."""

import socket


class SocketBroker:
    """A socket pair that every child inherits. One end of a new pair is passed through it."""

    def __init__(self) -> None:
        self._outside, self.inside = socket.socketpair(type=socket.SOCK_DGRAM)
        self._outside.setblocking(False)

    def connect(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self._outside, [b"."], [theirs.fileno()])
        return ours

    def accept(self) -> socket.socket | None:
        """Call it when `inside` is readable. None if this process is out of descriptors."""
        _, descriptors, _, _ = socket.recv_fds(self.inside, 1, 1)
        return socket.socket(fileno=descriptors[0]) if descriptors else None
