"""Runs that end in every usual way must leave nothing behind."""

import os
from dataclasses import dataclass
from pathlib import Path

from rig import processes
from rig.checks import MIB, comes_true, timed, together
from rig.gate import Gate
from rig.jobs import SETUP_FAILED, Job
from rig.server import Server

from . import Trial

AT_ONCE = 4
# Caches fill and the allocator keeps spare pages, but neither in step with the runs.
MEMORY_SLACK_MIB = 16
MAX_WRITE_AHEAD_MIB = 16
MAX_LEDGER_DESCRIPTORS = 64
# Other servers on the machine draw from the same IDs, and so push this one's up.
MAX_USER_IDS = 8 * AT_ONCE
LEAVE_THINGS = 'sleep 600 & touch "$HOME/litter"'


@dataclass
class Holdings:
    memory_mib: float
    descriptors: int
    ledger_descriptors: int  # apart, since the pool of readers grows and shrinks
    files: set[Path]

    @classmethod
    def of(cls, server: Server) -> "Holdings":
        # A run's folder is deleted after its end has been told.
        comes_true(lambda: not any(server.storage.glob("tmp/*")) and len(processes.family(server.id)) == 1, seconds=10)
        server.settle()
        opened = processes.open_files(server.id)
        of_ledger = sum("ledger.sqlite" in file for file in opened)
        patches = {server.storage / f"patches/{run}.patch" for run in server.submitted}
        return cls(server.own_processes()[0].private_mib, len(opened) - of_ledger, of_ledger,
                   set(server.storage.rglob("*")) - patches)


def run_and_discard(server: Server, number: int) -> None:
    match number % 8:
        case 0:
            run = server.run(Job(setup="exit 1"), SETUP_FAILED)
        case 1:
            run = server.run(Job(startup=LEAVE_THINGS, agent_script="exit 1"), "work_failed")
        case 2:
            with Gate() as gate:
                run = server.submit(Job(startup=LEAVE_THINGS, agent_script=str(gate)))
                gate.wait_for_arrivals(1)
                server.call("run/force", runId=run)
                server.finish(run, "force_stopped")
        case _:
            run = server.run(Job(startup=LEAVE_THINGS, agent_script='touch "$TMPDIR/litter"'))
    server.call("run/discard_workspace", runId=run)


def leaks(trial: Trial) -> None:
    count, warm_up = trial.scaled(2000, at_least=32), trial.scaled(200, at_least=8)
    with trial.server() as server:
        def work(runs: int) -> None:
            together(lambda number: run_and_discard(server, number), range(runs), AT_ONCE)

        work(warm_up)
        before = Holdings.of(server)
        seconds, _ = timed(lambda: work(count))
        after, starts = Holdings.of(server), trial.rig.take_agent_starts()

        marked = {process for process in processes.all_ids() if processes.has_mark(process, trial.rig.folder)}
        left = marked | {process.id for process in processes.family(server.id)[1:]}
        users = {start.user for start in starts}
        strays = sorted(after.files - before.files) + [
            start.temporary_folder for start in starts if os.path.lexists(start.temporary_folder)]
        write_ahead = (server.storage / "ledger/ledger.sqlite-wal").stat().st_size / MIB

    trial.note(f"{count:,} runs in {seconds:.1f} s, memory {before.memory_mib:.1f} to {after.memory_mib:.1f} MiB, "
               f"descriptors {before.descriptors} to {after.descriptors}, {len(left)} processes left, "
               f"{len(users)} user IDs, write-ahead log {write_ahead:.1f} MiB, {len(strays)} stray files")
    trial.check(after.memory_mib <= before.memory_mib + MEMORY_SLACK_MIB, "memory has grown")
    trial.check(after.descriptors <= before.descriptors, "descriptors have grown")
    trial.check(after.ledger_descriptors <= MAX_LEDGER_DESCRIPTORS, "the ledger's descriptors have grown")
    trial.check(not left, f"processes are left: {sorted(left)[:5]}")
    trial.check(len(users) <= MAX_USER_IDS, "user IDs are not used again")
    trial.check(write_ahead <= MAX_WRITE_AHEAD_MIB, "the write-ahead log has grown")
    trial.check(not strays, f"files are left: {', '.join(map(str, strays[:3]))}")
