"""What is submitted: graphs, hooks that print, and the request that carries them."""

import json
import re
import time
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from . import Repository
from .checks import WrongResult
from .processes import WORKLOAD_MARK

Node = dict[str, Any]

NULL = {"kind": "null"}
STATE = {"kind": "record", "fields": {"task": {"type": {"kind": "string"}, "required": True}}}
SETUP_FAILED = "environment_setup_failed"


def step(name: str) -> Node:
    return {"kind": "step", "name": name, "worker": "builtin.agent.worker@1", "instructions": "Work.",
            "input": NULL, "output": NULL, "inputBindings": [], "writeBindings": [], "attempts": 1}


def steps(count: int) -> list[Node]:
    return [step(f"step{number}") for number in range(count)]


def group(kind: str, name: str, **parts: object) -> Node:
    return {"kind": kind, "name": name, "state": STATE, "promotedStatePaths": [], **parts}


def error_of(node: Node) -> Node:
    return {"name": node["name"], "source": "error"}


def has_failed(node: Node) -> Node:
    return {"kind": "in", "value": error_of(node), "labels": ["crash", "malformed", "refusal", "timeout"]}


def graph(nodes: list[Node], fails_when: Node | None = None) -> Node:
    end: Node = {"kind": "succeed", "name": "done", "output": NULL, "bindings": []}
    if fails_when:
        give_up = {"kind": "fail", "name": "give_up", "reason": "work_failed"}
        end = group("choice", "check", branches=[{"when": fails_when, "node": give_up}], otherwise=end)
    return {"profile": "openengine.graph.full/v1", "policy": {"policy": "policy.native-v2@1", "default": "deny"},
            "initialInput": STATE, "root": group("seq", "run", children=[*nodes, end])}


def chain(length: int) -> Node:
    """Steps in a row. The run fails if the last one does."""
    nodes = steps(length)
    return graph(nodes, fails_when=has_failed(nodes[-1]))


def agent_names(value: object) -> Iterator[str]:
    if isinstance(value, dict) and value.get("kind") in ("step", "verifier"):
        yield value["name"]
    elif isinstance(value, (dict, list)):
        for child in value.values() if isinstance(value, dict) else value:
            yield from agent_names(child)


@dataclass
class Job:
    graph: Node = field(default_factory=lambda: chain(1))
    setup: str | None = "true"
    startup: str | None = "test -d src"
    agent_script: str = ":"
    repository: Repository | None = None  # instead of the rig's small one
    provider_url: str | None = None  # instead of OpenAI's

    def variables(self, folder: Path) -> dict[str, str]:
        return {WORKLOAD_MARK: str(folder), "AGENT_SCRIPT": self.agent_script}

    def request(self, folder: Path, usual: Repository) -> bytes:
        """As the official client would post it, with a new UUID of version 7 for the run."""
        run = str(uuid.UUID(f"{time.time_ns() // 10**6:012x}7{uuid.uuid4().hex[13:]}"))
        source = self.repository or usual
        fields = {"OPENAI_API_KEY": "made-up-key-for-load-tests"}
        if self.provider_url:
            fields["OPENAI_BASE_URL"] = self.provider_url
        agent = {"kind": "agent", "model": "stand-in", "connections": {"openai": list(fields)}}
        # With Active Memory on, the reference would add agents of its own.
        runtime = {"harness": "codex", "provider": "openai", "size": "medium",
                   "activeMemory": {"repository": False, "graph": False},
                   "nodes": dict.fromkeys(agent_names(self.graph), agent)}
        submission = {
            "title": "Load", "submissionKey": run, "graph": self.graph, "initialInput": {"task": "Work"},
            "runtime": runtime,
            "environment": {"setup": self.setup, "startup": self.startup, "variables": self.variables(folder)},
            "source": {"repository": source.url, "remote": {"url": source.url},
                       "branch": "main", "revision": source.tip},
        }
        return json.dumps({"runId": run, "connections": {"openai": fields}, "submission": submission}).encode()


def numbered_line(number: int) -> str:
    """How that line of `print_lines` begins."""
    return f"line {number:08} "


def print_lines(count: int, width: int = 74) -> str:
    return f"seq -f 'line %08.0f {'.' * (width - len(numbered_line(0)) - 1)}' {count}"


def messages(events: Iterable[Any]) -> Iterator[str]:
    return (event["record"]["message"] for event in events)


def expect_lines(log: Iterable[str], count: int) -> None:
    """Reads as far as the last of them."""
    search, due = re.compile(r"line (\d{8}) ").search, 1
    for text in log:
        if found := search(text):
            if int(found[1]) != due:
                break
            if due == count:
                return
            due += 1
    raise WrongResult(f"line {due:,} of {count:,} is missing or out of order")
