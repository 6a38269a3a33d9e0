"""One thing that is far larger than the server's memory may grow. Each is read back, under the same cap."""

import io
import shutil
import subprocess
from collections.abc import Iterator

from rig.checks import MIB, expect, timed
from rig.jobs import Job, expect_lines, print_lines
from rig.server import Server

from . import Trial

CAP_MIB = 256
# Git's index, from which the patch is made, takes about 400 bytes a file.
MANY_FILES_CAP_MIB = 512


def log_of(server: Server, run: str) -> Iterator[str]:
    with server.download(f"/ui/runs/{run}/log.txt") as reply:
        yield from io.TextIOWrapper(reply, encoding="utf-8")


def pipe_workspace(server: Server, run: str, script: str) -> str:
    """What the script prints, given the run's archive."""
    command = ["bash", "-o", "pipefail", "-c", script]
    with (server.download(f"/api/runs/{run}/workspace.tar.gz") as archive,
          subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as pipe):
        assert pipe.stdin
        shutil.copyfileobj(archive, pipe.stdin, MIB)
        printed = pipe.communicate()[0]
    expect(pipe.returncode == 0, f"`{script}` failed on the archive")
    return printed.decode().strip()


def long_log(trial: Trial) -> None:
    lines, width = trial.scaled(5_000_000), 200
    keep_all = ("--max-log-mib", str(2 * lines * width // MIB + 1))
    with trial.server(*keep_all) as server, trial.memory_cap(server, CAP_MIB):
        storing, run = timed(lambda: server.run(Job(startup=print_lines(lines, width))))
        reading, _ = timed(lambda: expect_lines(log_of(server, run), lines))
        trial.note(f"{lines * width / 1e6:,.0f} MB stored in {storing:.1f} s, read in {reading:.1f} s")


def long_line(trial: Trial) -> None:
    """From a hook it must arrive whole. From an agent it is an event, which may be cut but must not fail the run."""
    size = trial.scaled(50_000_000)
    event = '{"type":"item.completed","item":{"id":"0","type":"command_execution","command":"cat","aggregated_output":"'
    job = Job(startup=f"head -c {size} /dev/zero | tr '\\0' '~'",
              agent_script=f"printf %s '{event}'; head -c {size} /dev/zero | tr '\\0' x; echo '\"}}}}'")
    with trial.server("--max-log-mib", str(2 * size // MIB + 1)) as server, trial.memory_cap(server, CAP_MIB):
        seconds, run = timed(lambda: server.run(job))
        logged = sum(line.count("~") for line in log_of(server, run))
        trial.check(logged == size, f"{logged:,} of the hook's {size:,} bytes are in the log")
        trial.note(f"{size / 1e6:,.0f} MB from a hook and from an agent in {seconds:.1f} s")


def many_files(trial: Trial) -> None:
    folders, each = trial.scaled(500), 1000
    job = Job(startup=f"for n in $(seq {folders}); do mkdir $n; seq {each} | split -l 1 -a 3 - $n/file-; done")
    with trial.server() as server, trial.memory_cap(server, MANY_FILES_CAP_MIB):
        running, run = timed(lambda: server.run(job))
        reading, archived = timed(lambda: int(pipe_workspace(server, run, "tar -tz | grep -c /file-")))
        trial.check(archived == folders * each, f"{archived:,} of {folders * each:,} files are in the archive")
        trial.note(f"{folders * each:,} files made and saved in {running:.1f} s, read in {reading:.1f} s")


def large_file(trial: Trial) -> None:
    """Its content repeats, so that its copies do not fill the disk."""
    size = trial.scaled(5_000_000_000)
    content = f"head -c {size} <(yes {'0123456789' * 10})"
    with trial.server() as server, trial.memory_cap(server, CAP_MIB):
        running, run = timed(lambda: server.run(Job(startup=f"{content} >large")))
        compare = f"tar -xzO --wildcards '*large' | cmp - <({content})"
        reading, _ = timed(lambda: pipe_workspace(server, run, compare))
        trial.note(f"{size / 1e6:,.0f} MB made and saved in {running:.1f} s, read in {reading:.1f} s")
