"""One of the Compose files, brought up under a name of its own and removed again."""

import json
import os
import socket
import sys
import uuid
from pathlib import Path

from trial import call, uninterrupted

KINDS = ("container", "volume", "network")  # in an order in which they can be removed


def bridge_address() -> str:
    """This machine's address on Docker's default network, which both the client and containers reach."""
    return str(json.loads(call("ip", "-json", "-4", "address", "show", "docker0"))[0]["addr_info"][0]["local"])


def labelled(label: str) -> list[tuple[str, str]]:
    """The kind and ID of everything that has this label."""
    listings = {kind: ["ls", "--all"] if kind == "container" else ["ls"] for kind in KINDS}
    return [(kind, name) for kind, listing in listings.items()
            for name in call("docker", kind, *listing, "--quiet", "--filter", f"label={label}").split()]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


class Deployment:
    def __init__(self, compose: list[str], files: list[Path], image: str) -> None:
        self.image = image
        self.project = f"zeroshot-try-{uuid.uuid4().hex[:12]}"
        self.command = [*compose, "--project-name", self.project, *(f"--file={file}" for file in files)]
        # Not left to Docker: a client comes back only to the port that it knows.
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.env = os.environ | {"ZEROSHOT_IMAGE": image, "ZEROSHOT_PORT": str(port), "ZEROSHOT_TARGET_MAX_RUNS": "2"}

    def __enter__(self) -> "Deployment":
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with uninterrupted():
            try:
                self.compose("stop")  # first, so that the server starts nothing more
                if error_type and issubclass(error_type, Exception):
                    print(f"---- the server's log ----\n{self.compose('logs', '--no-log-prefix')}", file=sys.stderr)
                for kind, name in self.made_by_server():
                    force = ["--force", "--volumes"] if kind == "container" else []
                    call("docker", kind, "rm", *force, name)
            finally:
                self.compose("down", "--volumes")

    def compose(self, *arguments: str) -> str:
        return call(*self.command, *arguments, env=self.env)

    def start_new_container(self) -> str:
        """Gives its ID, once it is healthy."""
        self.compose("up", "--wait", "--force-recreate", "--pull", "never")
        return self.compose("ps", "--quiet", "server")

    def made_by_compose(self) -> list[tuple[str, str]]:
        return labelled(f"com.docker.compose.project={self.project}")

    def made_by_server(self) -> list[tuple[str, str]]:
        """The runs' containers, volumes and network, which Compose knows nothing of."""
        data = f"{self.project}_data"
        if ("volume", data) not in self.made_by_compose():
            return []
        # Read from the volume, since the server's container may be gone.
        placement = call("docker", "run", "--rm", "--network", "none", "--volume", f"{data}:/var/lib/zeroshot:ro",
                         "--entrypoint", "sh", self.image, "-c", "cat /var/lib/zeroshot/placement || true")
        words = placement.split()
        return labelled(f"zeroshot-target.server={words[1]}") if words[:1] == ["docker"] else []
