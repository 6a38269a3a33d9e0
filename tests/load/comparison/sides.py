"""Who does the work: a server in namespaces of its own, or no server at all."""

import json
import subprocess
import tempfile
from pathlib import Path

from rig import Rig
from rig.checks import together
from rig.jobs import Job
from rig.server import Server

# The reference has no flags for these, so both servers find them where it looks.
PROVIDE_AGENT_AND_CERTIFICATE = """
mount -t overlay overlay -o "lowerdir=$1:/usr/local/bin" /usr/local/bin
mount --bind "$2" /etc/ssl/certs/ca-certificates.crt
shift 2
"$@"
exit  # so that Bash stays, as the first process, to reap orphans
"""


def isolated(rig: Rig, *command: str | Path) -> Server:
    """Its mounts are private, and whatever it leaves running ends with it."""
    return Server(rig, command, launcher=[
        "/usr/bin/unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc",
        "bash", "-ec", PROVIDE_AGENT_AND_CERTIFICATE, "launcher", rig.programs, rig.git_host.certificate])


class Floor:
    """The hooks, the clone and the agents, and nothing else."""

    def __init__(self, rig: Rig, folder: Path) -> None:
        self.rig, self.folder, self.schema = rig, folder, folder / "schema.json"
        self.schema.write_text(json.dumps({"type": "object", "properties": {"response": {"type": "null"}}}))

    def run(self, job: Job, widths: list[int]) -> None:
        """The `widths` say how many agents work side by side, stage after stage."""
        workspace = tempfile.mkdtemp(dir=self.folder)
        env = self.rig.env | job.variables(self.rig.folder) | {"GIT_SSL_CAINFO": str(self.rig.git_host.certificate)}

        def call(*command: str | Path) -> None:
            subprocess.run(command, cwd=workspace, env=env, check=True, input=b"", stdout=subprocess.DEVNULL)

        call("bash", "-ec", job.setup or "")
        call("git", "clone", "--quiet", (job.repository or self.rig.repository).url, ".")
        call("bash", "-ec", job.startup or "")
        for width in widths:
            together(lambda _: call("codex", "exec", "--output-schema", self.schema, "-"), range(width), width)


Side = Server | Floor
