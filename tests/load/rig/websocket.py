"""A JSON-RPC client on a WebSocket, which can also leave bytes undecoded, or break the rules."""

import base64
import json
import os
import socket
import struct
from collections.abc import Iterator
from typing import Any

from .checks import TIMEOUT_SECONDS, WrongResult, expect

CONTINUATION, TEXT, CLOSE, PING, PONG = 0, 1, 8, 9, 10
SUBSCRIPTION_CLOSED = "subscription/closed"


class Closed(WrongResult):
    def __init__(self, code: int) -> None:
        super().__init__(f"the server closed the socket with {code}")
        self.code = code


def frame_head(opcode: int, length: int, is_last: bool = True) -> bytes:
    """Its mask is zero, so the payload follows as it is."""
    first, masked = is_last << 7 | opcode, 0x80
    if length < 126:
        return struct.pack("!BB4x", first, masked | length)
    if length < 1 << 16:
        return struct.pack("!BBH4x", first, masked | 126, length)
    return struct.pack("!BBQ4x", first, masked | 127, length)


class WebSocket:
    def __init__(self, port: int) -> None:
        self.link = socket.create_connection(("127.0.0.1", port), TIMEOUT_SECONDS)
        self.link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.unread = bytearray()
        self.link.sendall(f"GET /native-v2/oecp HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\nConnection: Upgrade\r\n"
                          f"Upgrade: websocket\r\nSec-WebSocket-Version: 13\r\n"
                          f"Sec-WebSocket-Key: {base64.b64encode(os.urandom(16)).decode()}\r\n\r\n".encode())
        self.buffer_until("\r\n\r\n")
        head, _, self.unread = self.unread.partition(b"\r\n\r\n")
        expect(head.startswith(b"HTTP/1.1 101"), f"the upgrade was refused: {bytes(head[:40])!r}")

    def __enter__(self) -> "WebSocket":
        return self

    def __exit__(self, *_: object) -> None:
        self.link.close()

    def send_frame(self, opcode: int, payload: bytes, is_last: bool = True) -> None:
        self.link.sendall(frame_head(opcode, len(payload), is_last) + payload)

    def ask(self, method: str, **params: object) -> None:
        self.send_frame(TEXT, json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}).encode())

    def call(self, method: str, **params: object) -> Any:
        self.ask(method, **params)
        answer = json.loads(self.message())
        expect("result" in answer, f"{method} was refused: {answer}")
        return answer["result"]

    def events(self) -> Iterator[Any]:
        """Those of the subscription, to its end."""
        while (message := json.loads(self.message()))["method"] != SUBSCRIPTION_CLOSED:
            yield message["params"]
        expect(message["params"]["reason"] == "done", f"the subscription ended with {message['params']}")

    def buffer_until(self, *texts: str) -> None:
        """Receives until one of them has come. It decodes nothing, so that a clock times the server and not Python."""
        searched = 0
        while all(self.unread.find(text.encode(), max(0, searched - len(text))) < 0 for text in texts):
            searched = len(self.unread)
            self._receive()

    def message(self) -> bytes:
        pieces = []
        while True:
            first, length = self._take(2)
            if length >= 126:
                length = int.from_bytes(self._take(2 if length == 126 else 8), "big")
            is_last, opcode, payload = first >> 7, first & 0xF, self._take(length)
            if opcode == CLOSE:
                raise Closed(int.from_bytes(payload[:2], "big"))
            if opcode == PING:
                self.send_frame(PONG, payload)
            elif opcode in (TEXT, CONTINUATION):
                pieces.append(payload)
                if is_last:
                    return b"".join(pieces)

    def _take(self, count: int) -> bytes:
        while len(self.unread) < count:
            self._receive()
        taken = bytes(self.unread[:count])
        del self.unread[:count]
        return taken

    def _receive(self) -> None:
        chunk = self.link.recv(1 << 18)
        expect(chunk, "the server hung up")
        self.unread += chunk
