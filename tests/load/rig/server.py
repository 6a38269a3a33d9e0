"""A server with a storage of its own, and the ways to talk to it and to watch it."""

import http.client
import json
import os
import re
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from . import Rig, processes
from .checks import TIMEOUT_SECONDS, comes_true, expect, repeating
from .jobs import Job
from .processes import Process
from .websocket import WebSocket


class Server:
    def __init__(self, rig: Rig, command: Sequence[str | Path], launcher: Sequence[str | Path] = ()) -> None:
        """The `launcher` is a command that runs its arguments as a descendant."""
        self.rig, self.program, self.submitted = rig, str(command[0]), list[str]()
        self.folder = Path(tempfile.mkdtemp(prefix="server.", dir=rig.folder))
        self.folder.chmod(0o711)
        self.storage, self.log = self.folder / "storage", self.folder / "server.log"
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.origin = f"http://127.0.0.1:{self.port}"
        self.command = [*launcher, *command, "--listen", f"127.0.0.1:{self.port}", "--public-origin", self.origin,
                        "--storage", self.storage]

    def __enter__(self) -> "Server":
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        subprocess.run(["rm", "-rf", self.folder], check=True)

    def start(self) -> None:
        with self.log.open("a") as log:
            self.child = subprocess.Popen(self.command, env=self.rig.env, stdin=subprocess.DEVNULL,
                                          stdout=log, stderr=log)
        try:
            comes_true(lambda: self.child.poll() is not None or self._answers(), seconds=60, interval=0.002)
            has_started = self.child.poll() is None and self._answers()
            expect(has_started, f"the server did not start: {self.log.read_text()[-500:]}")
            family = processes.family(self.child.pid)
            self.id = next(process.id for process in family if processes.program_of(process.id) == self.program)
        except BaseException:
            self.child.kill()
            raise

    def stop(self) -> None:
        if self.child.poll() is None:
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.kill(self.id, signal.SIGTERM)
                self.child.wait(30)
        self.kill()

    def kill(self) -> None:
        self.child.kill()
        self.child.wait()

    def _answers(self) -> bool:
        with suppress(OSError):
            return bool(self.get("/.well-known/zeroshot-native-v2"))
        return False

    # Talking to it

    @contextmanager
    def request(self, path: str, body: bytes | None = None) -> Iterator[http.client.HTTPResponse]:
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT_SECONDS)) as link:
            link.request("POST" if body else "GET", path, body, {"Content-Type": "application/json"} if body else {})
            yield link.getresponse()

    @contextmanager
    def download(self, path: str) -> Iterator[http.client.HTTPResponse]:
        with self.request(path) as reply:
            expect(reply.status == 200, f"{path} answered {reply.status}")
            yield reply

    def get(self, path: str) -> str:
        with self.download(path) as reply:
            return reply.read().decode()

    def post_submission(self, body: bytes) -> tuple[int, Any]:
        with self.request("/native-v2/run", body) as reply:
            return reply.status, json.load(reply)

    def submit(self, job: Job) -> str:
        status, answer = self.post_submission(job.request(self.rig.folder, self.rig.repository))
        expect(status == 200, f"a submission got {status}: {answer}")
        self.submitted.append(answer["runId"])
        return str(answer["runId"])

    def call(self, method: str, **params: object) -> Any:
        with WebSocket(self.port) as link:
            return link.call(method, **params)

    def subscribe(self, method: str, run: str, **params: object) -> WebSocket:
        link = WebSocket(self.port)
        link.call(method, runId=run, **params)
        return link

    def finish(self, run: str, failing_with: str | None = None) -> str:
        with self.subscribe("run/watch", run) as watch:
            result = list(watch.events())[-1]["status"]["terminalResult"]
        expect(result.get("reason") == failing_with, f"a run ended as {result}")
        return run

    def run(self, job: Job, failing_with: str | None = None) -> str:
        return self.finish(self.submit(job), failing_with)

    def register_with_client(self) -> None:
        self._client("target", "add", "load", "--url", self.origin, "--direct")

    def client(self, *arguments: str) -> Iterator[Any]:
        """Runs the official client to its end. What it printed is decoded only when it is asked for."""
        return map(json.loads, self._client(*arguments, "--target", "load").splitlines())

    def _client(self, *arguments: str) -> bytes:
        env = self.rig.env | {"HOME": str(self.folder)}
        # Into a file, so that the client never waits for a reader.
        with tempfile.TemporaryFile(dir=self.folder) as output:
            done = subprocess.run([self.rig.official_program, *arguments], env=env, stdout=output,
                                  stderr=subprocess.PIPE, text=True, timeout=TIMEOUT_SECONDS)
            expect(done.returncode == 0, f"zeroshot {arguments[0]} failed: {done.stderr[:300]}")
            output.seek(0)
            return output.read()

    # Watching it

    def own_processes(self) -> list[Process]:
        """The main one, then its workers and the programs that they run for themselves, such as Git."""

        def is_workload(process: int) -> bool:
            return processes.program_of(process) != self.program and processes.has_mark(process, self.rig.folder)

        return processes.family(self.id, leaving_out=is_workload)

    def gauges(self) -> dict[str, int]:
        """How many unfinished runs /metrics counts in each state."""
        found = re.findall(r'^zeroshot_runs{state="(\w+)"} (\d+)$', self.get("/metrics"), re.MULTILINE)
        return {state: int(count) for state, count in found}

    def gauge(self, state: str) -> int | None:
        return self.gauges().get(state)

    def cpu_seconds(self) -> float:
        return sum(process.cpu_seconds for process in self.own_processes())

    @contextmanager
    def sampling(self, interval: float = 0.05) -> Iterator[list[list[Process]]]:
        samples = [self.own_processes()]
        with repeating(lambda: samples.append(self.own_processes()), interval):
            yield samples

    def settle(self) -> None:
        """Waits, for at most a minute, until it has finished what it does in the background."""

        def is_idle() -> bool:
            before = self.cpu_seconds()
            time.sleep(0.15)
            return self.cpu_seconds() == before and not any(self.storage.glob("tmp/*"))

        comes_true(is_idle, seconds=60, interval=0)
