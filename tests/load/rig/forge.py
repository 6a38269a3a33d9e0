"""As much of GitLab as one project needs, whose merge requests pass their pipeline and then await an approval."""

import json
import subprocess
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, urlsplit

from git_host import SYSTEM_PATH, Backend, GitHost, Repository

from .jobs import NULL, STATE, Job, Node, graph, has_failed, step

PROJECT = "acme/app"
API = "/api/v4/projects/acme%2Fapp"
# Where a pipeline is required, delivery does not pause for checks that may yet appear.
SETTINGS = {"path_with_namespace": PROJECT, "only_allow_merge_if_pipeline_succeeds": True}


@dataclass
class Pull:
    fields: dict[str, Any]
    reads: int = 0


class Forge(GitHost):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.RequestHandlerClass = Handler
        self._serve_under_leaf_certificate(folder)
        self.repository = self.publish("app", commits=1)
        self._git("config", "http.receivepack", "true")
        self._git("config", "receive.autogc", "false")
        self.lock = threading.Lock()
        self.pulls: list[Pull] = []
        self.request_times: list[float] = []
        self.poll_times: list[float] = []
        self.unknown_requests: list[str] = []
        self.approves_next_polled = False

    def _serve_under_leaf_certificate(self, folder: Path) -> None:
        """Unlike Git, the server's forge client refuses an authority's certificate as a host's own."""
        command = (
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 1 -subj /CN=forge "
            "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE "
            "-CA ca.pem -CAkey ca.key -keyout leaf.key -out leaf.pem"
        )
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
        self.socket.context.load_cert_chain(folder / "leaf.pem", folder / "leaf.key")

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

    def handle_error(self, *_: object) -> None:
        """Killed servers and workers drop their connections."""

    def answer(self, method: str, target: str, body: dict[str, Any]) -> tuple[int, object]:
        self.request_times.append(time.monotonic())
        url = urlsplit(target)
        match method, url.path.removeprefix(API).split("/")[1:]:
            case "GET", []:
                return 200, SETTINGS
            case "GET", ["merge_requests"]:
                branch = parse_qs(url.query)["source_branch"][0]
                return 200, [pull.fields for pull in self.pulls if pull.fields["source_branch"] == branch]
            case "POST", ["merge_requests"]:
                return 201, self._open(body)
            case "GET", ["merge_requests", number]:
                return 200, self._read(self.pulls[int(number) - 1])
            case "PUT", ["merge_requests", number, "merge"]:
                fields = self.pulls[int(number) - 1].fields
                if fields["detailed_merge_status"] != "mergeable" or body["sha"] != fields["sha"]:
                    return 405, {"message": "405 Method Not Allowed"}
                self._git("update-ref", "refs/heads/main", fields["sha"], self.repository.tip)
                fields["state"] = "merged"
                return 200, fields
        self.unknown_requests.append(f"{method} {target}")
        return 404, {"message": "404 Not found"}

    def _open(self, request: dict[str, Any]) -> dict[str, Any]:
        number, branch = len(self.pulls) + 1, request["source_branch"]
        head, url = self._git("rev-parse", branch), f"{self.origin}/{PROJECT}/-/merge_requests/{number}"
        fields = request | {
            "iid": number,
            "web_url": url,
            "state": "opened",
            "sha": head,
            "source_project_id": 1,
            "target_project_id": 1,
            "detailed_merge_status": "not_approved",
            "head_pipeline": {"id": number, "sha": head, "ref": branch, "status": "success", "web_url": url},
        }
        self.pulls.append(Pull(fields))
        return fields

    def _read(self, pull: Pull) -> dict[str, Any]:
        pull.reads += 1
        # The first read is the worker's, by which it finds that it must wait.
        if pull.reads > 1:
            self.poll_times.append(time.monotonic())
            if self.approves_next_polled:
                self.approves_next_polled = False
                pull.fields["detailed_merge_status"] = "mergeable"
        return pull.fields

    def _git(self, *arguments: str) -> str:
        folder = self.repository.folder
        return subprocess.check_output(["git", *arguments], cwd=folder, env={"PATH": SYSTEM_PATH}, text=True).strip()


class Handler(Backend):
    server: Forge

    def do_GET(self) -> None:
        if not self.path.startswith("/api/"):
            return super().do_GET()
        request = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        with self.server.lock:
            status, answer = self.server.answer(self.command, self.path, request)
            body = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_PUT = do_GET


def record(types: dict[str, Node], required: bool = True) -> Node:
    return {"kind": "record", "fields": {name: {"type": kind, "required": required} for name, kind in types.items()}}


def merging_graph() -> Node:
    """One step, and a delivery whose receipt is the run's output."""
    text, outcomes = {"kind": "string"}, ["merged", "conflict", "ci_failed"]
    labels = {"version": ["v1"], "mode": ["merge"], "outcome": outcomes}
    receipt = dict.fromkeys(["repository", "targetBranch", "headRevision", "pullRequestId"], text)
    receipt |= {name: {"kind": "enum", "values": values} for name, values in labels.items()}
    deliver = {
        "kind": "verifier",
        "name": "deliver",
        "worker": "builtin.git-delivery.merge@1",
        "attempts": 1,
        "input": NULL,
        "output": record(receipt),
        "signals": {"delivery": outcomes},
        "diagnostic": record({"message": text}),
        "inputBindings": [],
        "writeBindings": [
            {"target": [name], "value": {"node": "deliver", "channel": "out", "path": [name]}} for name in receipt
        ],
    }
    merging = graph([step("work"), deliver], fails_when=has_failed(deliver))
    root, check = merging["root"], merging["root"]["children"][-1]
    root["state"] = check["state"] = {**STATE, "fields": STATE["fields"] | record(receipt, required=False)["fields"]}
    check["otherwise"]["output"] = record(receipt)
    check["otherwise"]["bindings"] = [
        {"target": [name], "value": {"source": "state", "path": [name]}} for name in receipt
    ]
    return merging


class MergingJob(Job):
    def __init__(self, forge: Forge) -> None:
        super().__init__(merging_graph(), repository=forge.repository)
        self.forge = forge

    def request(self, folder: Path, usual: Repository) -> bytes:
        request = json.loads(super().request(folder, usual))
        request["connections"]["gitlab"] = {"GITLAB_TOKEN": "made-up-token-for-load-tests"}
        submission = request["submission"]
        submission["runtime"]["nodes"]["deliver"] = {
            "kind": "git_delivery",
            "connections": {"gitlab": ["GITLAB_TOKEN"]},
        }
        submission["source"]["remote"]["forge"] = {
            "provider": "source.gitlab",
            "repository": PROJECT,
            "baseUrl": self.forge.origin,
        }
        return json.dumps(request).encode()
