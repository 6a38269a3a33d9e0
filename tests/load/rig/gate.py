"""A line of Bash at which hooks and agents wait until they are let go."""

import socket

from .checks import TIMEOUT_SECONDS


class Gate:
    def __init__(self) -> None:
        self.listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self.listener.settimeout(TIMEOUT_SECONDS / 5)
        self.waiting: list[socket.socket] = []

    def __str__(self) -> str:
        return f"read </dev/tcp/127.0.0.1/{self.listener.getsockname()[1]} || true"

    def __enter__(self) -> "Gate":
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
        self.listener.close()

    def wait_for_arrivals(self, count: int) -> None:
        while len(self.waiting) < count:
            self.waiting.append(self.listener.accept()[0])

    def release(self) -> None:
        while self.waiting:
            self.waiting.pop().close()
