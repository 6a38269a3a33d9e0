"""What a user waits for after a run's start: a resume, the downloads, a push and the pages."""

import json
import subprocess
import time
from pathlib import Path

from rig import Repository
from rig.checks import MIB, expect, timed
from rig.jobs import Job
from rig.server import Server

from .people import CONNECTIONS
from .projects import django
from .warm import repository_of

Figures = dict[str, float]

RUN_PAGES = ["", "/executions/1", "/log", "/changes", "/changes/files", "/checkpoints", "/submission"]
OTHER_PAGES = ["", "profiles", "connections", "projects", "caches", "usage", "status", "status/disk"]
EDIT = "find django/db -name '*.py' | xargs sed -i '1i # Edited.'"


def bytes_of(server: Server, path: str) -> int:
    with server.download(path) as reply:
        return sum(len(piece) for piece in iter(lambda: reply.read(MIB), b""))


def large_workspace(server: Server) -> Figures:
    """Django with its virtual environment. The agent edits a hundred files, and fails until the resume."""
    repository = repository_of(server.rig, django(server.rig), True)
    script = f"(($(wc -l <notes.txt) > 2)) || {{ {EDIT}; exit 1; }}"
    failed = server.run(Job(repository=repository, setup=None, startup=None, agent_script=script), "work_failed")
    server.settle()
    server.rig.take_agent_starts()
    start = time.time()
    with server.request(f"/api/runs/{failed}/resume", json.dumps({"connections": CONNECTIONS}).encode()) as reply:
        run = server.finish(json.load(reply)["id"])
    resume = server.rig.take_agent_starts()[0].at - start

    server.settle()
    archive, size = timed(lambda: bytes_of(server, f"/api/runs/{run}/workspace.tar.gz"))
    expect(size > 30 * MIB, f"the archive has only {size} bytes")
    paths = [f"/ui/runs/{run}{page}" for page in RUN_PAGES] + [f"/ui/{page}" for page in OTHER_PAGES]
    pages = [timed(lambda path=path: server.get(path))[0] for path in paths]
    return {"resume": resume, "archive": archive, "page": max(pages)}


def large_binary(mib: int, server: Server) -> Figures:
    noted = server.rig.folder / "agent-starts"
    script = f'head -c {mib}M /dev/urandom >large; echo "$EPOCHREALTIME 0 /" >{noted}'
    run = server.run(Job(agent_script=script))
    seconds = time.time() - server.rig.take_agent_starts()[0].at
    expect(bytes_of(server, f"/api/runs/{run}/changes.patch") > mib * MIB, "the patch lacks the file")
    return {"large-patch": seconds}


class PushingJob(Job):
    def request(self, folder: Path, usual: Repository) -> bytes:
        request = json.loads(super().request(folder, usual))
        request["submission"]["runtime"]["nodes"]["deliver"] = {"kind": "git_delivery", "connections": {}}
        return json.dumps(request).encode()


def push(server: Server) -> Figures:
    """From the reviewers' start, since they answer at once."""
    rig = server.rig
    repository = repository_of(rig, django(rig), True)
    subprocess.run(["git", "config", "http.receivepack", "true"], cwd=repository.folder, check=True)
    show = [rig.official_program, "template", "show", "software-change", "--delivery", "push"]
    graph = json.loads(subprocess.check_output(show, env=rig.env))
    server.run(PushingJob(graph, repository=repository, setup=None, startup=None, agent_script=EDIT))
    return {"push": time.time() - rig.take_agent_starts()[-1].at}
