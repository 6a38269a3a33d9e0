"""Runs that await an approval must cost the server and the forge next to nothing, and outlive a kill."""

import tempfile
import time
from pathlib import Path

from rig import processes
from rig.checks import comes_true, expect, timed, together
from rig.forge import Forge, MergingJob
from rig.gate import Gate
from rig.jobs import Job
from rig.server import Server

from . import Trial

SLOTS = 4
WINDOW_SECONDS = 60
MAX_GROWTH_MIB = 50
MAX_SHARE_OF_A_CORE = 0.01
GITHUB_REQUESTS_AN_HOUR = 5000
# What the server counts for a poll, since GitHub may charge that much. A poll of this mock takes only two requests.
COST_OF_A_POLL = 4
# RATE_FOR_NEW_WAITS in server/control/runs/forges.rs. It holds for the first half hour of a wait.
BURST, REQUESTS_AN_HOUR = 1250, 1500
MAX_OPENING_SECONDS = 25 * 60
MAX_MERGE_SECONDS = 120
STOPPED_RUNS = 3


def waiting(trial: Trial) -> None:
    count = trial.scaled(1000, at_least=STOPPED_RUNS + 2)
    with (
        Forge(Path(tempfile.mkdtemp(dir=trial.rig.folder))) as forge,
        trial.server("--max-runs", str(SLOTS), git_host=forge) as server,
    ):
        server.settle()
        idle_mib = server.own_processes()[0].resident_mib
        seconds, runs = timed(lambda: open_pulls(server, forge, count))
        trial.note(f"{count:,} runs suspended in {seconds:.0f} s, idle server {idle_mib:.1f} MiB")
        watch(trial, server, forge, idle_mib)

        server.kill()
        trial.note(f"started again in {timed(server.start)[0]:.1f} s")
        # A run that is being polled still counts as waiting.
        trial.check(server.gauge("waiting") == count, "not all runs are waiting after the restart")
        with server.sampling(interval=0.5) as samples:
            time.sleep(5)
        check_memory(trial, "after that", samples, idle_mib)

        merged = merge_next_polled(trial, server, forge, runs)
        for run in [run for run in runs if run != merged][-STOPPED_RUNS:]:
            server.call("run/force", runId=run)
            server.finish(run, "force_stopped")
        left = count - 1 - STOPPED_RUNS
        trial.check(comes_true(lambda: server.gauge("waiting") == left, seconds=10), f"not {left:,} runs still wait")
        trial.note(f"{STOPPED_RUNS} force-stopped")
        trial.check(not forge.unknown_requests, f"the mock forge cannot answer {forge.unknown_requests[:3]}")


def open_pulls(server: Server, forge: Forge, count: int) -> list[str]:
    """Returns when all the runs are suspended."""
    runs = together(server.submit, [MergingJob(forge)] * count, at_once=8)
    comes_true(lambda: not server.gauge("queued"), MAX_OPENING_SECONDS, interval=1)
    comes_true(lambda: len(forge.pulls) >= count, seconds=30)
    failures = list(ended(server).values())[:1]
    expect(len(forge.pulls) == count, f"{len(forge.pulls):,} pull requests for {count:,} runs: {failures}")

    # A waiting run keeps its worker for two minutes, unless another run wants its slot.
    with Gate() as gate:
        others = [server.submit(Job(agent_script=str(gate), repository=forge.repository)) for _ in range(SLOTS)]
        gate.wait_for_arrivals(SLOTS)
    for run in others:
        server.finish(run)
    comes_true(lambda: server.gauge("waiting") == count and not processes.children_of(server.id), seconds=30)
    expect(server.gauge("waiting") == count, f"of {count:,} runs, /metrics counts {server.gauges()}")
    return runs


def ended(server: Server) -> dict[str, object]:
    """The result of each run that has one."""
    runs = server.call("run/list")["runs"]
    return {run["runId"]: result for run in runs if (result := run["status"].get("terminalResult"))}


def watch(trial: Trial, server: Server, forge: Forge, idle_mib: float) -> None:
    start, cpu_before = time.monotonic(), server.cpu_seconds()
    with server.sampling(interval=0.5) as samples:
        time.sleep(WINDOW_SECONDS)
    end = time.monotonic()
    share = (server.cpu_seconds() - cpu_before) / (end - start)

    check_memory(trial, "waiting", samples, idle_mib)
    trial.note(f"CPU {share:.2%}")
    trial.check(share < MAX_SHARE_OF_A_CORE, f"the server uses {share:.2%} of a core")
    children = {process.name for sample in samples for process in sample[1:]}
    trial.check(not children, f"the server has child processes: {sorted(children)}")
    check_requests(trial, forge, start, end)


def check_memory(trial: Trial, when: str, samples: list[list[processes.Process]], idle_mib: float) -> None:
    mib = max(sample[0].resident_mib for sample in samples)
    trial.note(f"{when} {mib:.1f} MiB resident ({mib - idle_mib:+.1f})")
    trial.check(mib - idle_mib < MAX_GROWTH_MIB, f"{when}: {mib - idle_mib:.0f} MiB more than the idle server")


def check_requests(trial: Trial, forge: Forge, start: float, end: float) -> None:
    def allowed_by(moment: float) -> float:
        return BURST + REQUESTS_AN_HOUR * (moment - forge.request_times[0]) / 3600

    def cost_by(moment: float) -> int:
        return COST_OF_A_POLL * sum(at <= moment for at in forge.poll_times)

    cost, allowed = cost_by(end), allowed_by(end)
    trial.note(f"polls cost {cost:,} requests of {allowed:,.0f} allowed")
    trial.check(cost, "no run was polled")
    trial.check(cost <= allowed, "the polls cost more than the burst and the rate allow")

    seen, cost_in_window = sum(start < at <= end for at in forge.request_times), cost - cost_by(start)
    hourly = max(seen, cost_in_window) * 3600 / (end - start)
    trial.note(f"in {end - start:.0f} s the forge saw {seen} requests, counted as {hourly:,.0f} an hour")
    # So many runs spend the burst long before the last of them is suspended.
    if len(forge.pulls) * COST_OF_A_POLL >= 2 * BURST or allowed_by(start) - cost_by(start) < 2 * COST_OF_A_POLL:
        trial.check(hourly <= GITHUB_REQUESTS_AN_HOUR, f"{hourly:,.0f} requests an hour are more than GitHub allows")
    else:
        trial.note("that rate is not checked, since the burst may not have been spent")


def merge_next_polled(trial: Trial, server: Server, forge: Forge, runs: list[str]) -> str:
    """Returns the run that has merged."""
    forge.approves_next_polled, start = True, time.monotonic()
    has_merged = comes_true(lambda: any(pull.fields["state"] == "merged" for pull in forge.pulls), MAX_MERGE_SECONDS)
    expect(has_merged, f"no approved pull request was merged in {MAX_MERGE_SECONDS} s")
    comes_true(lambda: ended(server).keys() & runs, seconds=30, interval=0.5)
    results = {run: result for run, result in ended(server).items() if run in runs}
    expect(len(results) == 1, f"one run was approved, and these ended: {results}")
    run = server.finish(*results)
    round_minutes = len(runs) * COST_OF_A_POLL * 60 / REQUESTS_AN_HOUR
    trial.note(f"the next run to be polled was approved, and merged after {time.monotonic() - start:.0f} s")
    trial.note(f"no given run was awaited: past the burst, a round of polls takes at least {round_minutes:.0f} min")
    return run
