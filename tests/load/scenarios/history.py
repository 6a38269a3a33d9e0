"""A long history must be as quick as one of a hundredth of its size. Both are copies, made by SQL, of real runs."""

import json
import re
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from statistics import median

from rig.checks import MIB, expect, timed
from rig.jobs import SETUP_FAILED, Job, messages, numbered_line, print_lines
from rig.ledger import copy_id, copy_run, open_ledger
from rig.server import Server
from rig.websocket import WebSocket

from . import Trial

LINES_OF_A_RUN = 500
PAGE_ROWS = 50
# The oldest copies failed and have a word of their own, so that a search without an index would read all others first.
RARE_RUNS = 3
SAMPLES = 9
MAX_RATIO, NOISE_SECONDS = 3, 0.02
MAX_START_SECONDS = 1
MAX_LIST_BYTES = 60 * MIB
LIST_CAP_MIB = 512


@dataclass
class History:
    server: Server
    copies: int
    long_run: str
    long_lines: int

    @classmethod
    def seed(cls, server: Server, copies: int) -> "History":
        """The newest run is a real one, with ten lines for each copy, in which to seek."""
        failed = server.run(Job(setup=f"{print_lines(LINES_OF_A_RUN, width=16)}; exit 1"), SETUP_FAILED)
        succeeded = server.run(Job(startup=print_lines(LINES_OF_A_RUN, width=16)))
        server.stop()
        with closing(open_ledger(server)) as ledger, ledger:
            copy_run(ledger, failed, range(RARE_RUNS), "Zebra")
            copy_run(ledger, succeeded, range(RARE_RUNS, copies), "Chore")
        server.start()
        return cls(server, copies, server.run(Job(startup=print_lines(10 * copies))), 10 * copies)

    def ids(self) -> list[str]:
        """Oldest first."""
        return [*self.server.submitted[:-1], *map(copy_id, range(self.copies)), self.long_run]

    def expect_rows(self, query: str, count: int) -> None:
        rows = set(re.findall(r'href="/ui/runs/([0-9a-f-]{36})"', self.server.get(f"/ui/?{query}")))
        expect(len(rows) == count, f"/ui/?{query} shows {len(rows)} runs instead of {count}")

    def read_old_run(self) -> None:
        page = self.server.get(f"/ui/runs/{copy_id(self.copies // 2)}/log/lines")
        expect(numbered_line(LINES_OF_A_RUN) in page, "an old run's log lacks its last line")

    def page_by_api(self) -> None:
        runs = json.loads(self.server.get(f"/native-v2/run-history?after={copy_id(self.copies // 2)}"))["runs"]
        expect(runs[0]["runId"] == copy_id(self.copies // 2 - 1), "the history's page starts at the wrong run")

    def seek(self) -> None:
        head = int(self.server.call("run/status", runId=self.long_run)["atCursor"].removeprefix("v2:"))
        with self.server.subscribe("run/logs", self.long_run, fromCursor=f"v2:{head - 100}") as link:
            tail = list(messages(link.events()))
        expect(len(tail) <= 100 and numbered_line(self.long_lines) in "".join(tail), "a seek gave the wrong lines")


READS: dict[str, Callable[[History], object]] = {
    "first page": lambda history: history.expect_rows("", PAGE_ROWS),
    "old page": lambda history: history.expect_rows(f"before={PAGE_ROWS + 10}", PAGE_ROWS),
    "API page": History.page_by_api,
    "old log": History.read_old_run,
    "rare word": lambda history: history.expect_rows("q=zebra", RARE_RUNS),
    "common word": lambda history: history.expect_rows("q=chore", PAGE_ROWS),
    "rare state": lambda history: history.expect_rows("state=failed", RARE_RUNS + 1),
    "common state": lambda history: history.expect_rows("state=succeeded", PAGE_ROWS),
    "common word in rare state": lambda history: history.expect_rows("q=chore&state=failed", 0),
    "metrics": lambda history: history.server.get("/metrics"),
    "seek": History.seek,
}


def restart_seconds(history: History) -> float:
    history.server.stop()
    return timed(history.server.start)[0]


def compare(trial: Trial, name: str, seconds: Callable[[History], float], short: History, long: History) -> float:
    turns = [(seconds(short), seconds(long)) for _ in range(SAMPLES)]
    few, many = map(median, zip(*turns))
    trial.note(f"{name} {many * 1000:.1f}/{few * 1000:.1f}")
    trial.check(many <= MAX_RATIO * few + NOISE_SECONDS, f"{name} takes {many / few:.1f} times as long")
    return float(many)


def list_everything(trial: Trial, history: History) -> None:
    """With the longest titles, 100,000 runs are more than the official client takes in one message."""
    server, ids = history.server, history.ids()
    server.stop()
    with closing(open_ledger(server)) as ledger, ledger:
        ledger.execute("UPDATE runs SET title = printf('%-256s', title)")
    server.start()
    server.register_with_client()
    with trial.memory_cap(server, LIST_CAP_MIB, "peak"):
        seconds, printed = timed(lambda: server.client("list"))
        runs = next(printed)["runs"]
        trial.note(f"zeroshot list gave {len(runs):,} in {seconds:.1f} s")
    size = len(json.dumps(runs, separators=(",", ":")))
    trial.check([run["runId"] for run in runs] == ids[-len(runs):], "the list is not of the newest runs, oldest first")
    trial.check(len(runs) == len(ids) or size > 0.99 * MAX_LIST_BYTES, f"the list was cut at {size:,} bytes")

    with trial.memory_cap(server, LIST_CAP_MIB, "with ten lists unread"), ExitStack() as sockets:
        for _ in range(10):
            sockets.enter_context(WebSocket(server.port)).ask("run/list")
        server.settle()


def history(trial: Trial) -> None:
    with trial.server() as one, trial.server() as other:
        short = History.seed(one, trial.scaled(1000, at_least=2 * PAGE_ROWS))
        long = History.seed(other, trial.scaled(100_000, at_least=2 * PAGE_ROWS))
        trial.note(f"ms with {long.copies:,}/{short.copies:,} runs of {LINES_OF_A_RUN} lines")
        start_up = compare(trial, "start-up", restart_seconds, short, long)
        trial.check(start_up <= MAX_START_SECONDS, f"start-up takes {start_up:.1f} s")
        for name, read in READS.items():
            compare(trial, name, lambda history: timed(lambda: read(history))[0], short, long)
        list_everything(trial, long)
