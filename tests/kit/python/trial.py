"""What the trials of deployments have in common: commands, the client, a Git host and a scripted model."""

import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import model
from git_host import GitHost

INTERRUPTS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
TIMEOUT_SECONDS = 240


class TryError(Exception):
    pass


def expect(holds: object, message: str) -> None:
    if not holds:
        raise TryError(message)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Puts off Ctrl-C: the daemon goes on making what a killed command asked for, and nothing would remove that."""
    received: list[int] = []
    handlers = {number: signal.signal(number, lambda number, _: received.append(number)) for number in INTERRUPTS}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if received:
        raise KeyboardInterrupt


def call(*command: str, env: dict[str, str] | None = None, stdin: str = "") -> str:
    # In a session of its own, the terminal's Ctrl-C does not reach it.
    with uninterrupted():
        return subprocess.run(command, env=env, check=True, input=stdin, capture_output=True, text=True, timeout=600,
                              start_new_session=True).stdout.strip()


@contextmanager
def reporting() -> Iterator[None]:
    """Ends the program on a failure or an interrupt, with no traceback."""
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    for number in INTERRUPTS:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    except subprocess.CalledProcessError as error:
        sys.exit(f"try: {shlex.join(map(str, error.cmd))} ended with status {error.returncode}\n{error.stderr or ''}")
    except (TryError, OSError, subprocess.TimeoutExpired) as error:
        sys.exit(f"try: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def install_tools() -> Path:
    """Gives the folder that has the client."""
    return Path(subprocess.check_output([Path(__file__).parents[2] / "install-tools"], text=True).strip(), "bin")


class Follower:
    """A client's command that goes on in the background."""

    def __init__(self, command: list[str], checkout: Path, env: dict[str, str], output: Path) -> None:
        self.stdout, self.stderr = output, output.with_suffix(".err")
        with self.stdout.open("w") as stdout, self.stderr.open("w") as stderr:
            self.process = subprocess.Popen(command, cwd=checkout, env=env, stdin=subprocess.DEVNULL,
                                            stdout=stdout, stderr=stderr)

    def events(self) -> list[Any]:
        return [json.loads(line) for line in self.stdout.read_text().split("\n")[:-1]]

    def run_id(self) -> str:
        """Empty until the run has been accepted."""
        return next((event["runId"] for event in self.events() if "runId" in event), "")

    def last_output(self) -> str:
        return f"{self.stdout.name}: {self.stderr.read_text()}{self.events()[-1:]}"

    def finish(self) -> list[Any]:
        expect(self.process.wait(TIMEOUT_SECONDS) == 0, f"the client failed in {self.last_output()}")
        return self.events()

    def end(self) -> None:
        self.process.kill()
        self.process.wait()


class Trial(ExitStack):
    """A Git host, a model and a client, for a deployment that the client knows as the target `trial`."""

    def __init__(self) -> None:
        super().__init__()
        self.followers: list[Follower] = []

    def prepare(self, script: model.Script, address: str, programs: Path) -> dict[str, str]:
        """Serves Git and the model at that address. Gives variables for the server."""
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="zeroshot-try.")))
        git_host = GitHost(self.folder, address)
        self.checkout, self.certificate = self.folder / "checkout", git_host.certificate
        model_url = model.serve(script, address)
        self.gateway = {"GATEWAY_BASE_URL": model_url, "GATEWAY_API_KEY": "made-up-key-for-the-trial"}
        # A home of its own keeps the user's zeroshot and Git settings, keys and proxies out of it.
        self.env = {"HOME": str(self.folder), "PATH": f"{programs}:{os.environ['PATH']}",
                    "GIT_SSL_CAINFO": str(self.certificate)}
        git_host.publish_sample(self.checkout, self.env)
        # The model is no proxy, so the agent CLI reaches nothing beyond this machine.
        return {"HTTPS_PROXY": model_url, "NO_PROXY": address}

    def json_file(self, name: str, value: object) -> Path:
        path = self.folder / f"{name}.json"
        path.write_text(json.dumps(value))
        return path

    def client(self, name: str, *arguments: str) -> Follower:
        command = ["zeroshot", *arguments, "--target", "trial"]
        follower = Follower(command, self.checkout, self.env, self.folder / name)
        self.callback(follower.end)
        self.followers.append(follower)
        return follower

    def wait_until(self, what: str, condition: Callable[[], object]) -> None:
        """For as long as every run is meant to be live, so that no client may end."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not condition():
            for follower in self.followers:
                if follower.process.poll() is not None:
                    raise TryError(f"a client ended before {what}, in {follower.last_output()}")
            expect(time.monotonic() < deadline, f"gave up waiting until {what}")
            time.sleep(0.05)
