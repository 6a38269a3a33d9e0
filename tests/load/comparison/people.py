"""What a person does to a run through `/api`, on a server with a long history."""

import json
import time
from contextlib import closing
from typing import Any

from rig.checks import comes_true, expect, timed
from rig.gate import Gate
from rig.jobs import NULL, Job, graph, step
from rig.ledger import copy_run, open_ledger
from rig.server import Server

QUESTION = {
    "kind": "verifier",
    "name": "question",
    "worker": "builtin.request.ask@1",
    "instructions": "Go on?",
    "input": NULL,
    "output": NULL,
    "diagnostic": NULL,
    "signals": {"decision": ["no", "yes"]},
    "inputBindings": [],
    "writeBindings": [],
    "attempts": 1,
}
CONNECTIONS = {"openai": {"OPENAI_API_KEY": "made-up-key-for-load-tests"}}


def call(server: Server, path: str, body: object = None) -> tuple[float, Any]:
    """The time that it took, and its answer."""

    def send() -> object:
        with server.request(f"/api/runs{path}", None if body is None else json.dumps(body).encode()) as reply:
            answer = json.load(reply)
            expect(reply.status == 200, f"{path} answered {answer}")
            return answer

    server.settle()
    return timed(send)


def await_state(server: Server, run: str, state: str) -> None:
    def is_there() -> bool:
        return bool(json.loads(server.get(f"/api/runs/{run}"))["state"] == state)

    expect(comes_true(is_there, seconds=60, interval=0.01), f"the run did not become {state}")


def fill_history(server: Server, copies: int) -> None:
    original = server.run(Job())
    server.stop()
    with closing(open_ledger(server)) as ledger, ledger:
        copy_run(ledger, original, range(copies), "Chore")
    server.start()


def calls_in_long_history(copies: int, server: Server) -> dict[str, float]:
    if not server.submitted:
        fill_history(server, copies)
    with Gate() as gate:
        job = Job(graph([step("before"), QUESTION, step("after")]), agent_script=str(gate))
        run = server.submit(job)
        gate.wait_for_arrivals(1)
        server.rig.take_agent_starts()
        steer_seconds, _ = call(server, f"/{run}/steer", {"text": "Be brief"})
        asked_at = time.time() - steer_seconds
        gate.wait_for_arrivals(2)
        reached = server.rig.take_agent_starts()[0].at - asked_at
        acts = [steer_seconds, call(server, f"/{run}/pause", {})[0], call(server, f"/{run}/resume", {})[0]]
        gate.release()
        await_state(server, run, "waiting")

        reads = [call(server, path) for path in ("", "?q=chore", "?state=waiting", f"/{run}")]
        expect([listed["id"] for listed in reads[2][1]["runs"]] == [run], "the waiting run is not listed")
        acts.append(call(server, f"/{run}/answer", {"signals": {"decision": "yes"}})[0])
        gate.wait_for_arrivals(1)
        acts.append(call(server, f"/{run}/stop", {})[0])
        await_state(server, run, "stopped")
        gate.release()

        continues = []
        for action in ("resume", "follow-up"):
            seconds, successor = call(server, f"/{run}/{action}", {"text": "Go on", "connections": CONNECTIONS})
            continues.append(seconds)
            run = successor["id"]
            gate.wait_for_arrivals(1)
            call(server, f"/{run}/stop", {})
            await_state(server, run, "stopped")
            gate.release()
    return {
        "api-read": max(seconds for seconds, _ in reads),
        "api-act": max(acts),
        "api-continue": max(continues),
        "steer": reached,
    }
