"""Each workload takes one sample on one side, checks it, and gives a figure for each of its rows."""

import functools
import json
import subprocess
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from rig import Repository, Rig
from rig.checks import expect, timed, together
from rig.gate import Gate
from rig.jobs import SETUP_FAILED, Job, chain, expect_lines, messages, numbered_line, print_lines
from rig.server import Server
from rig.websocket import SUBSCRIPTION_CLOSED, WebSocket

from . import projects, results, warm
from .checks import check_requests
from .people import calls_in_long_history
from .proxy import proxied_requests
from .sides import Floor, Side

# Times are in seconds, and sizes in their row's unit.
Figures = dict[str, float]

SMALL_STEPS, LARGE_STEPS, FOLLOWERS, NEW_COMMITS = 20, 4, 20, 5


def run_on(side: Side, job: Job, widths: list[int]) -> None:
    if isinstance(side, Floor):
        side.run(job, widths)
    else:
        side.run(job)


def agent_starts(rig: Rig, due: int) -> list[float]:
    starts = [start.at for start in rig.take_agent_starts()]
    expect(len(starts) == due, f"{len(starts)} agents ran instead of {due}")
    return starts


def one_run(side: Side) -> Figures:
    show = [str(side.rig.official_program), "template", "show", "software-change", "--delivery", "none"]
    job, start = Job(json.loads(subprocess.check_output(show, env=side.rig.env))), time.time()
    seconds, _ = timed(lambda: run_on(side, job, widths=[1, 2]))
    return {"run": seconds, "first-agent": agent_starts(side.rig, 3)[0] - start}


def run_steps(side: Side, job: Job, count: int) -> tuple[float, float]:
    """The time to the first agent, and from one agent to the next."""
    job.graph = chain(count)
    with Gate() as gate:
        start = time.time()
        if isinstance(side, Floor):
            side.run(job, [1] * count)
        else:
            # The reference deletes a success's checkpoints, so the last step waits while they are counted.
            job.agent_script = f"mapfile notes <notes.txt; if ((${{#notes[@]}} == {count})); then {gate}; fi"
            run = side.submit(job)
            gate.wait_for_arrivals(1)
            saved = len(side.call("run/checkpoints", runId=run)["checkpoints"])
            gate.release()
            side.finish(run)
            expect(saved >= count, f"{saved} checkpoints for {count} steps")
    first, *_, last = agent_starts(side.rig, count)
    return first - start, (last - first) / (count - 1)


def small_steps(side: Side) -> Figures:
    return {"step": run_steps(side, Job(), SMALL_STEPS)[1]}


def large_steps(files: int, side: Side) -> Figures:
    startup = (f"for ((left = {files}; left > 0; left -= 1000)); do mkdir -p deps/$left; "
               "head -c $(((left < 1000 ? left : 1000) * 512)) /dev/urandom | basenc --base16 --wrap 0 "
               "| split -b 1024 -a 3 - deps/$left/; done")
    first, between = run_steps(side, Job(startup=startup), LARGE_STEPS)
    return {"checkpoint": between, "checkpoint-first": first}


def long_log(lines: int, server: Server) -> Figures:
    """The hook fails after printing, so that the log ends with no checkout and no agent."""
    # The reference drops what is still in the pipe soon after the hook's end, so a pipeful of blanks comes last.
    job = Job(setup=f"{print_lines(lines)}; printf '%65536s'; exit 1")
    ingest, printed = timed(lambda: server.client("logs", server.submit(job)))
    expect_lines(messages(printed), lines)
    run = server.finish(server.submitted[-1], SETUP_FAILED)
    server.settle()

    replay, printed = timed(lambda: server.client("logs", run))
    expect_lines(messages(printed), lines)

    start = time.perf_counter()
    with server.subscribe("run/logs", run) as link:
        link.buffer_until(SUBSCRIPTION_CLOSED)
        wire = time.perf_counter() - start
        expect_lines(messages(link.events()), lines)
    return {"ingest": ingest, "replay": replay, "replay-wire": wire}


def followed_log(lines: int, server: Server) -> Figures:
    """The hook prints once all follow, and stays until they have read: the reference would lose its last lines."""

    def read(link: WebSocket) -> None:
        link.buffer_until(numbered_line(lines), SUBSCRIPTION_CLOSED)

    with Gate() as before, Gate() as after, ExitStack() as sockets:
        run = server.submit(Job(setup=f"{before}; {print_lines(lines)}; {after}; exit 1"))
        before.wait_for_arrivals(1)
        links = [sockets.enter_context(server.subscribe("run/logs", run)) for _ in range(FOLLOWERS)]
        start = time.perf_counter()
        before.release()
        together(read, links, FOLLOWERS)
        seconds = time.perf_counter() - start
        for link in links:
            expect_lines(messages(link.events()), lines)
        after.wait_for_arrivals(1)
    server.finish(run, SETUP_FAILED)
    return {"fanout": seconds}


def burst(runs: int, side: Side) -> Figures:
    def run_all() -> Figures:
        seconds, _ = timed(lambda: together(lambda _: run_on(side, Job(), widths=[1]), range(runs), runs))
        agent_starts(side.rig, runs)
        return {"burst": seconds}

    if isinstance(side, Floor):
        return run_all()
    is_fresh = not side.submitted
    with side.sampling() as samples:
        figures = run_all()
    totals = [sum(process.resident_mib for process in sample) for sample in samples]
    side.settle()
    between = sum(process.resident_mib for process in side.own_processes())
    figures |= {"memory": max(totals), "memory-between": between}
    return figures | ({"memory-idle": totals[0]} if is_fresh else {})


def long_list(runs: int, server: Server) -> Figures:
    while len(server.submitted) < runs:
        server.run(Job(setup="exit 1"), SETUP_FAILED)
    server.settle()
    seconds, printed = timed(lambda: server.client("list"))
    expect([run["runId"] for run in next(printed)["runs"]] == server.submitted, "the list is wrong")
    return {"list": seconds}


@functools.cache
def large_repository(rig: Rig, commits: int) -> Repository:
    return rig.git_host.publish("large", commits)


def repeat_clone(commits: int, side: Side) -> Figures:
    rig, repository = side.rig, large_repository(side.rig, commits)
    if isinstance(side, Server):
        # Untimed. It also fetches what was added for the other sides' turns.
        side.run(Job(repository=repository))
        side.settle()
        agent_starts(rig, 1)
    repository.add_commits(NEW_COMMITS)
    # The agent checks the workspace, after its start has been noted.
    has_all = f"[[ $(git rev-parse HEAD) == {repository.tip} && $(git rev-list --count HEAD) == {repository.commits} ]]"
    rig.git_host.reply_sizes.clear()
    start = time.time()
    run_on(side, Job(repository=repository, agent_script=f"{has_all} || exit 1"), widths=[1])
    return {"repeat-clone": agent_starts(rig, 1)[0] - start, "repeat-fetched": sum(rig.git_host.reply_sizes) / 1024}


@dataclass
class Workload:
    sample: Callable[[Any], Figures]
    rounds: int
    rows: dict[str, tuple[str, str]]  # the unit, and what it measures
    has_floor: bool = False
    has_reference: bool = True
    variants: list[str] = field(default_factory=list)  # flags with which our server takes further turns
    flags: Callable[[Rig], list[str]] = lambda _: []


def workloads(scale: float) -> list[Workload]:
    files, lines, followed, runs, history, commits, stored, binary = (
        max(1, round(full * scale)) for full in (20_000, 10_000, 1000, 20, 300, 50_000, 100_000, 850))
    return [
        Workload(one_run, 9, has_floor=True, rows={
            "run": ("ms", "`software-change` in one round, from submission to its end"),
            "first-agent": ("ms", "From its submission to its first agent")}),
        Workload(small_steps, 3, has_floor=True, rows={
            "step": ("ms", "From one agent's start to the next's, with a checkpoint between")}),
        Workload(functools.partial(large_steps, files), 3, has_floor=True, rows={
            "checkpoint": ("ms", f"The same with {files:,} files in the workspace"),
            "checkpoint-first": ("ms", "Submission to the first agent, with a startup that makes those files")}),
        Workload(functools.partial(long_log, lines), 3, rows={
            "ingest": ("ms", f"A hook's {lines:,} lines, from submission through `zeroshot logs`"),
            "replay": ("ms", "Those lines again, through `zeroshot logs`"),
            "replay-wire": ("ms", "Those lines again, read from the socket")}),
        Workload(functools.partial(followed_log, followed), 3, rows={
            "fanout": ("ms", f"{followed:,} lines, live, to {FOLLOWERS} followers")}),
        Workload(functools.partial(burst, runs), 3, has_floor=True, rows={
            "burst": ("ms", f"{runs:,} runs of one step at once"),
            "memory": ("MiB", "Resident memory at the peak of that, with child processes"),
            "memory-between": ("MiB", "Resident memory between such bursts"),
            "memory-idle": ("MiB", "Resident memory before the first run")}),
        Workload(functools.partial(long_list, history), 15, rows={
            "list": ("ms", f"`zeroshot list` of {history:,} runs")}),
        Workload(functools.partial(repeat_clone, commits), 3, has_floor=True, variants=["--keep-mirrors 0s"], rows={
            "repeat-clone": ("ms", f"Submission to the first agent, in a second run on {commits:,} commits"),
            "repeat-fetched": ("KiB", f"What the Git host sends for that run, with {NEW_COMMITS} new commits")}),
        Workload(functools.partial(check_requests, files), 3, has_reference=False, rows={
            "check-stored": ("ms", f"`zeroshot-check` with a stored pass, in a repository of {files:,} files"),
            "check-run": ("ms", "The same when it must run a check that takes no time")}),
        Workload(functools.partial(warm.compare, "python", projects.django, 1), 3, has_reference=False,
                 rows=warm.rows("python", "Django, with its tests' dependencies")),
        Workload(functools.partial(warm.compare, "node", projects.npm, 1), 3, has_reference=False,
                 rows=warm.rows("node", "npm, with `npm ci`")),
        Workload(functools.partial(warm.compare, "node-tools", projects.webpack, 1), 3, has_reference=False,
                 rows=warm.rows("node-tools", "webpack, with `npm ci` of its development tools too")),
        Workload(functools.partial(warm.compare, "rust", projects.ripgrep, 1), 3, has_reference=False,
                 rows=warm.rows("rust", "ripgrep, with `cargo build`")),
        Workload(functools.partial(warm.compare, "eight", projects.django, warm.AT_ONCE), 1, has_reference=False,
                 rows=warm.rows("eight", f"Django, {warm.AT_ONCE} runs at once, until the last")),
        Workload(functools.partial(warm.compare, "container", projects.django, 1), 3, has_reference=False,
                 rows=warm.rows("container", "Django, in a container"), flags=warm.container_flags),
        Workload(results.large_workspace, 3, has_reference=False, rows={
            "resume": ("ms", "From a resume to its first agent, with Django and its virtual environment"),
            "archive": ("ms", "Downloading that workspace"),
            "page": ("ms", "The slowest page, with that run")}),
        Workload(results.push, 3, has_reference=False, rows={
            "push": ("ms", "From the reviewers' start to the end of a run that pushes a hundred of its files")}),
        Workload(functools.partial(results.large_binary, binary), 1, has_reference=False, rows={
            "large-patch": ("ms", f"From an agent's end to the run's, with a new binary of {binary:,} MiB")}),
        Workload(proxied_requests, 3, has_reference=False, rows={
            "proxy-first": ("ms", "What the model proxy adds to the first byte, for a request of 200 KB and 200 events"),
            "proxy-end": ("ms", "What it adds to the end of that answer"),
            "proxy-memory": ("MiB", "What 100 such requests add to a worker's resident memory")}),
        Workload(functools.partial(calls_in_long_history, stored), 9, has_reference=False, rows={
            "api-read": ("ms", f"The slowest of listing, searching and showing by `/api`, with {stored:,} runs stored"),
            "api-act": ("ms", "The slowest of steering, pausing, resuming, answering and stopping, likewise"),
            "api-continue": ("ms", "The slower of resuming a stopped run and following one up, likewise"),
            "steer": ("ms", "From a message's request to the agent's next turn")}),
    ]
