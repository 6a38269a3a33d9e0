"""Clients that misbehave or ask for the most, while an ordinary one must still be served."""

import socket
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from rig.checks import MIB, repeating, timed, together
from rig.jobs import SETUP_FAILED, Job, Node, error_of, graph, group, has_failed, step, steps
from rig.server import Server
from rig.websocket import CONTINUATION, TEXT, Closed, WebSocket, frame_head

from . import Trial

CAP_MIB = 256
MAX_ANSWER_SECONDS = 5
MAX_REFUSAL_SECONDS = 15
# The server gives a request's head, and then its body, 30 seconds.
MAX_STALL_SECONDS = 45
MESSAGE_TOO_BIG = 1009


@contextmanager
def server_with_bystander(trial: Trial) -> Iterator[Server]:
    with trial.server() as server:
        run, waits = server.run(Job()), list[float]()
        with (trial.memory_cap(server, CAP_MIB),
              repeating(lambda: waits.append(timed(lambda: server.call("run/status", runId=run))[0]), interval=0.05)):
            yield server
        trial.note(f"another client waited at most {max(waits) * 1000:,.0f} ms")
        trial.check(max(waits) <= MAX_ANSWER_SECONDS, f"another client waited {max(waits):.1f} s")


def offer(link: socket.socket, data: bytes) -> None:
    """The server may refuse to take it all."""
    link.settimeout(1)
    with suppress(OSError):
        link.sendall(data)


def status_by(deadline: float, link: socket.socket) -> str:
    link.settimeout(max(0.001, deadline - time.monotonic()))
    try:
        return link.recv(4096)[len("HTTP/1.1 "):][:3].decode() or "closed"
    except TimeoutError:
        return "open"
    except ConnectionError:
        return "closed"


def half_sent(trial: Trial) -> None:
    """Waiting for the server to give up on them takes half a minute at any size, so only the full scale does."""
    heads, bodies = trial.scaled(1000), trial.scaled(200, at_least=20)
    with server_with_bystander(trial) as server, ExitStack() as sockets:
        def begin(data: bytes) -> socket.socket:
            link = sockets.enter_context(socket.create_connection(("127.0.0.1", server.port)))
            offer(link, data)
            return link

        head = (f"POST /native-v2/run HTTP/1.1\r\nHost: 127.0.0.1:{server.port}\r\n"
                "Content-Type: application/json\r\n").encode()
        most_of_a_body = head + b"Content-Length: %d\r\n\r\n" % (4 * MIB) + b" " * (3 * MIB)
        links = together(begin, [head] * heads + [most_of_a_body] * bodies, at_once=16)
        deadline = time.monotonic() + (MAX_STALL_SECONDS if trial.rig.scale >= 1 else 1)
        server.run(Job())
        fates = Counter(status_by(deadline, link) for link in links)
        trial.note(f"{heads:,} heads and {bodies} bodies of 3 MiB: {dict(sorted(fates.items()))}")
        trial.check(fates["503"], "no large body was refused")
        trial.check(fates.keys() <= {"408", "503", "closed", "open"}, "some got an answer that does not fit")
        if trial.rig.scale >= 1:
            trial.check(not fates["open"], f"{fates['open']} were still open after {MAX_STALL_SECONDS} s")


def frames(trial: Trial) -> None:
    """Messages over the limit of 1 MiB, and then messages within it that are never finished."""
    refused, unfinished, piece = trial.scaled(100), trial.scaled(1000), b" " * (MIB // 2)
    oversized = [
        frame_head(TEXT, 1 << 40),
        frame_head(TEXT, 2 * MIB) + piece * 4,
        b"".join(frame_head(opcode, len(piece), is_last=False) + piece for opcode in [TEXT, *[CONTINUATION] * 3]),
    ]
    with server_with_bystander(trial) as server, ExitStack() as sockets:
        def close_code(data: bytes) -> int | None:
            with WebSocket(server.port) as link:
                offer(link.link, data)
                link.link.settimeout(MAX_REFUSAL_SECONDS)
                try:
                    link.message()
                except Closed as closed:
                    return closed.code
            return None

        def leave_unfinished(_: int) -> None:
            offer(sockets.enter_context(WebSocket(server.port)).link, frame_head(TEXT, MIB) + (piece * 2)[:-1])

        seconds, codes = timed(lambda: together(close_code, oversized * refused, at_once=16))
        trial.check(set(codes) == {MESSAGE_TOO_BIG}, f"oversized messages were closed with {set(codes)}")
        together(leave_unfinished, range(unfinished), at_once=64)
        server.run(Job())
        trial.note(f"{len(codes)} oversized refused in {seconds:.1f} s, {unfinished:,} of 1 MiB left unfinished")


def nested(depth: int) -> Node:
    node = step("innermost")
    for level in range(depth - 2):
        node = group("loop", f"level{level}", maxIterations=1, body=node)
    return graph([node])


def guarded(guards: int) -> Node:
    work = step("work")
    return graph([work], fails_when={"kind": "any", "guards": [has_failed(work)] * (guards - 1)})


def looping(executions: int) -> Node:
    return graph([group("loop", "again", maxIterations=executions, body=step("work"))])


def hard_to_judge() -> Node:
    nodes = steps(60)
    half = {"kind": "k_of_n", "count": 30, "values": list(map(error_of, nodes)), "labels": ["crash"]}
    return graph(nodes, fails_when={"kind": "all", "guards": [half, {"kind": "not", "guard": half}]})


def graphs(trial: Trial) -> None:
    """Each limit is met and then passed, by several clients at once. A failing setup keeps the graphs from running."""
    copies = trial.scaled(16, at_least=2)
    cases: dict[str, tuple[Node | bytes, int]] = {
        "4,096 nodes": (graph(steps(4094)), 200), "4,097 nodes": (graph(steps(4095)), 400),
        "4,096 guards": (guarded(4096), 200), "4,097 guards": (guarded(4097), 400),
        "64 levels": (nested(64), 200), "65 levels": (nested(65), 400),
        "65,536 executions": (looping(65_536), 200), "65,537 executions": (looping(65_537), 400),
        "a guard too hard to judge": (hard_to_judge(), 200),
        "a million brackets": (b'{"submission":{"graph":' + b"[" * MIB, 400),
        "a million zeros": (b'{"submission":{"graph":[' + b"0," * 1_000_000 + b"0]}}", 400),
        "5 MiB": (b" " * (5 * MIB), 413),
    }
    with server_with_bystander(trial) as server:
        def body(content: Node | bytes) -> bytes:
            if isinstance(content, bytes):
                return content
            return Job(content, setup="exit 1").request(trial.rig.folder, trial.rig.repository)

        took = {}
        for name, (content, due) in cases.items():
            bodies = [body(content) for _ in range(copies)]
            took[name], answers = timed(lambda: together(server.post_submission, bodies, copies))
            wrong = [(status, answer) for status, answer in answers if status != due]
            trial.check(not wrong, f"{name}: {wrong[:1]} instead of {due}")
            trial.check(took[name] <= MAX_REFUSAL_SECONDS, f"{name}: the answers took {took[name]:.1f} s")
            for status, answer in answers:
                if status == 200:
                    server.finish(answer["runId"], SETUP_FAILED)
        slowest = max(took, key=took.__getitem__)
        trial.note(f"{len(cases)} kinds, {copies} at once, slowest {took[slowest]:.2f} s ({slowest})")
