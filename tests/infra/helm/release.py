"""The chart, installed in a throw-away cluster under a name of its own and removed again."""

import json
import socket
import socketserver
import subprocess
import sys
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from trial import call, uninterrupted

PROJECT = Path(__file__).resolve().parents[3]
CLUSTER = str(PROJECT / "tests/infra/cluster")
CHART = str(PROJECT / "deploy/kubernetes/chart")


@contextmanager
def new_cluster(folder: Path, image: str) -> Iterator[Path]:
    try:
        call(CLUSTER, "up", str(folder), image)
        yield folder
    finally:
        call(CLUSTER, "down", str(folder))


def relay(address: tuple[str, int]) -> str:
    """Gives a loopback URL for that address. Unlike `kubectl port-forward`, it outlasts the pod behind it."""

    def copy(source: socket.socket, sink: socket.socket) -> None:
        with suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    class Handler(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            with suppress(OSError), socket.create_connection(address, timeout=5) as far:
                far.settimeout(None)
                threading.Thread(target=copy, args=(far, self.request), daemon=True).start()
                copy(self.request, far)

    server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler)
    server.daemon_threads = True
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_address[1]}"


class Release:
    """Its name is also that of its namespace, its volume and that volume's class."""

    def __init__(self, cluster: Path) -> None:
        self.name = f"try-{uuid.uuid4().hex[:8]}"
        self.runs = f"{self.name}-runs"
        self.server = f"deployment/{self.name}"
        self.volume = cluster / self.name
        self.env = {"HOME": str(cluster), "PATH": str(cluster / "bin"), "KUBECONFIG": str(cluster / "kubeconfig")}

    def __enter__(self) -> "Release":
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with uninterrupted():
            if error_type and issubclass(error_type, Exception):
                for command in [("events",), ("events", "--namespace", self.runs), ("logs", self.server)]:
                    with suppress(subprocess.CalledProcessError):
                        print(f"---- kubectl {' '.join(command)} ----\n{self.kubectl(*command)}", file=sys.stderr)
            # Else a live run would have minutes in which to save its work, with no server to take it.
            self.kubectl("delete", self.server, "--ignore-not-found", "--cascade=foreground")
            self.kubectl("delete", "jobs", "--all", "--namespace", self.runs, "--cascade=orphan")
            self.kubectl("delete", "pods", "--all", "--namespace", self.runs, "--now")
            self.kubectl("delete", f"namespace/{self.name}", f"namespace/{self.runs}", f"persistentvolume/{self.name}",
                         "--ignore-not-found")
            call("rm", "-rf", str(self.volume))

    def kubectl(self, *arguments: str, stdin: str = "") -> str:
        return call("kubectl", "--namespace", self.name, *arguments, env=self.env, stdin=stdin)

    def helm(self, *arguments: str, stdin: str = "") -> str:
        return call("helm", "--namespace", self.name, *arguments, env=self.env, stdin=stdin)

    def objects(self, kinds: str, namespace: str) -> list[Any]:
        return list(json.loads(self.kubectl("get", kinds, "--namespace", namespace, "--output=json"))["items"])

    def install(self, values: dict[str, object]) -> str:
        """Gives the server's URL, once it is ready."""
        self.make_volume()
        self.kubectl("create", "namespace", self.name)
        self.kubectl("label", "namespace", self.name, "pod-security.kubernetes.io/enforce=restricted")
        values = values | {"storage": {"className": self.name, "size": "1Gi"}}
        self.helm("install", self.name, CHART, "--values=-", stdin=json.dumps(values))
        self.wait_for_server()
        return relay((self.kubectl("get", "service", self.name, "--output=jsonpath={.spec.clusterIP}"), 8080))

    def make_volume(self) -> None:
        """As a provisioner would, with its top owned by root."""
        self.volume.mkdir()
        anywhere = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "Exists"}]}
        spec = {"storageClassName": self.name, "capacity": {"storage": "1Gi"}, "accessModes": ["ReadWriteOnce"],
                "local": {"path": str(self.volume)}, "nodeAffinity": {"required": {"nodeSelectorTerms": [anywhere]}}}
        volume = {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": self.name}, "spec": spec}
        self.kubectl("create", "--filename=-", stdin=json.dumps(volume))

    def wait_for_server(self) -> None:
        self.kubectl("rollout", "status", self.server, "--timeout=120s")

    def server_pod(self) -> str:
        (pod,) = self.objects("pods", self.name)
        return str(pod["metadata"]["name"])
