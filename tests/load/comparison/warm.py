"""Warm starts: a project's script as its install, against the same script as startup."""

import functools
import json
import re
import shutil
import subprocess
import time
from collections.abc import Callable

from rig import Repository, Rig
from rig.checks import MIB, expect, together
from rig.jobs import Job
from rig.server import Server

from .projects import Project, django

Figures = dict[str, float]

AT_ONCE = 8
IMAGE = "zeroshot-target:local"
# The agent's start goes into the change, where it can be read in every placement.
NOTE_START = 'tail -n 1 "$LOAD_FOLDER/agent-starts" >started'


@functools.cache
def repository_of(rig: Rig, project: Project, has_install: bool, /) -> Repository:
    repository = rig.git_host.publish(f"{project.name}-{'warm' if has_install else 'cold'}", commits=1)
    repository.add_folder(project.source)
    if has_install:
        repository.add_files({".zeroshot/project.toml": f"[install]\nrun = {json.dumps(project.install)}"})
    return repository


def time_to_agents(server: Server, project: Project, has_install: bool, runs: int) -> float:
    """From submitting the runs, on a new commit, until the last of their agents has started."""
    repository = repository_of(server.rig, project, has_install)
    repository.add_commits(1)
    is_right = f"[[ $(git rev-parse HEAD) == $(git rev-parse origin/main) ]] && {project.probe}"
    # The probes wait, or the first agents' would slow down the later runs.
    pause = 0 if runs == 1 else 3
    script = f"{NOTE_START}; sleep {pause}; {{ {is_right}; }} >&2 || exit 1"
    startup = None if has_install else project.install
    job = Job(repository=repository, setup=None, startup=startup, agent_script=script)
    server.settle()
    start = time.time()
    ids = together(lambda _: server.run(job), range(runs), runs)
    starts = []
    for run in ids:
        noted = re.search(r"^\+(\d+\.\d+) ", server.get(f"/api/runs/{run}/changes.patch"), re.MULTILINE)
        expect(noted, "an agent has not noted its start")
        starts.append(float(noted[1]))
    return max(starts) - start


def stored_bytes(server: Server) -> int:
    """Without the write-ahead log, whose size is bounded."""
    server.settle()
    command = ["du", "--summarize", "--block-size=1", "--exclude=*-wal", server.storage]
    return int(subprocess.check_output(command).split()[0])


def warm_up(server: Server, project: Project, runs: int) -> None:
    """Untimed. Both repositories get their mirror, and the hooks their caches."""
    if not server.submitted:
        time_to_agents(server, project, has_install=False, runs=1)
        time_to_agents(server, project, has_install=True, runs=runs)


def compare(row: str, make_project: Callable[[Rig], Project], runs: int, server: Server) -> Figures:
    project = make_project(server.rig)
    warm_up(server, project, runs)
    cold = time_to_agents(server, project, has_install=False, runs=runs)
    before = stored_bytes(server)
    warm = time_to_agents(server, project, has_install=True, runs=runs)
    stored = (stored_bytes(server) - before) / runs / MIB
    return {f"{row}-cold": cold, row: warm, f"{row}-gain": cold / warm, f"{row}-stored": stored}


def rows(row: str, what: str) -> dict[str, tuple[str, str]]:
    return {
        f"{row}-cold": ("ms", f"{what}: submission to the first agent, with the script as startup"),
        row: ("ms", "The same as `install`"),
        f"{row}-gain": ("times", "How much quicker that is"),
        f"{row}-stored": ("MiB", "What the storage grows by, for each such run"),
    }


def container_flags(rig: Rig) -> list[str]:
    """Builds an image that has the stand-in agent and Django's wheels."""
    context = rig.folder / "image"
    wheels = django(rig).source.parent / "wheels"
    shutil.copytree(wheels, context / "wheels")
    shutil.copy(rig.programs / "codex", context)
    (context / "Dockerfile").write_text(
        f"FROM {IMAGE}\nCOPY codex /opt/stand-in/\nCOPY wheels {wheels}\nENV PATH=/opt/stand-in:$PATH\n"
        f"RUN chmod 777 {rig.folder}\n"
    )
    subprocess.run(
        ["docker", "build", "--quiet", "--tag", "zeroshot-target:bench", context], check=True, stdout=subprocess.DEVNULL
    )
    return ["--placement", "docker", "--run-image", "zeroshot-target:bench"]
