"""Many runs, and many clients, at once."""

import time
from contextlib import ExitStack

from rig.checks import timed, together
from rig.gate import Gate
from rig.jobs import SETUP_FAILED, Job, expect_lines, messages, print_lines
from rig.server import Server

from . import Trial

IDLE_SECONDS = 3
MAX_IDLE_SHARE_OF_A_CORE = 0.02


def queue(trial: Trial) -> None:
    """Submissions wait behind one run, and then each gets its turn, in order."""
    count = trial.scaled(1000)
    with trial.server("--max-runs", "1") as server, Gate() as gate, trial.memory_cap(server, 128):
        turns = server.folder / "turns"
        first = server.submit(Job(agent_script=str(gate)))
        gate.wait_for_arrivals(1)
        jobs = [Job(setup=f"echo {number} >>{turns}; exit 1") for number in range(count)]
        admitting, runs = timed(lambda: list(map(server.submit, jobs)))
        queued = server.gauge("queued")
        trial.check(queued == count, f"/metrics counts {queued} of {count} queued runs")
        trial.check(not turns.exists(), "a run started without a slot")

        gate.release()
        server.finish(first)
        draining, _ = timed(lambda: [server.finish(run, SETUP_FAILED) for run in runs])
        order = list(map(int, turns.read_text().split()))
        trial.check(order == list(range(count)), "runs did not start once each, in order")
        trial.note(f"{count:,} admitted in {admitting:.1f} s, worked off in {draining:.1f} s")


def followers(trial: Trial) -> None:
    """A tenth never read. They follow a run that prints more than their sockets hold, and must hold up no one."""
    live, everyone = trial.scaled(100, at_least=2), trial.scaled(1000, at_least=10)
    deaf, lines, loud_lines = everyone // 10, 200, trial.scaled(200_000, at_least=50_000)
    with trial.server("--max-runs", str(live)) as server, Gate() as gate, ExitStack() as sockets:
        def job(count: int) -> Job:
            return Job(startup=f"{gate}; {print_lines(count)}")

        jobs = [job(loud_lines)] + [job(lines)] * (live - 1)
        start = time.perf_counter()
        loud, *quiet = together(server.submit, jobs, at_once=8)
        gate.wait_for_arrivals(live)
        trial.note(f"{live} runs live in {time.perf_counter() - start:.1f} s")
        working = server.gauge("working")
        trial.check(working == live, f"/metrics counts {working} of {live} working runs")

        followed = [loud] * (deaf + 1) + [quiet[number % len(quiet)] for number in range(everyone - deaf - 1)]
        links = [sockets.enter_context(server.subscribe("run/logs", run)) for run in followed]
        trial.note(f"{everyone:,} followers, {deaf} deaf")
        expect_idle(trial, server, "waiting")

        with trial.memory_cap(server, 128 + 4 * live):
            start = time.perf_counter()
            gate.release()
            for link, run in zip(links[deaf:], followed[deaf:]):
                expect_lines(messages(link.events()), loud_lines if run == loud else lines)
            for run in [loud, *quiet]:
                server.finish(run)
            trial.note(f"all others served in {time.perf_counter() - start:.1f} s")
        expect_idle(trial, server, "stalled")


def expect_idle(trial: Trial, server: Server, state: str) -> None:
    server.settle()
    before = server.cpu_seconds()
    time.sleep(IDLE_SECONDS)
    share = (server.cpu_seconds() - before) / IDLE_SECONDS
    trial.note(f"CPU while {state} {share:.1%}")
    trial.check(share <= MAX_IDLE_SHARE_OF_A_CORE, f"with followers {state}, the server uses {share:.1%} of a core")
