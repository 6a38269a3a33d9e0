"""What checks cost in a large repository, beside their own time."""

import functools
import json
import random
from statistics import median

from rig import Repository, Rig
from rig.checks import expect
from rig.jobs import Job
from rig.server import Server

PROJECT_FILE = """
[[checks]]
name = "tests"
run = "test -f notes.txt"
"""
# The first request runs the check, and the others get its stored pass.
ASKING = """
for _ in {0..5}; do
  start=$EPOCHREALTIME
  answer=$(zeroshot-check tests)
  echo "$start $EPOCHREALTIME $answer" >>"$LOAD_FOLDER/check-answers"
done
"""


@functools.cache
def repository_with(rig: Rig, files: int) -> Repository:
    repository = rig.git_host.publish("wide", commits=1)
    texts = {f"src/{number // 100}/{number}.rs": random.Random(number).randbytes(512).hex() for number in range(files)}
    repository.add_files(texts | {".zeroshot/project.toml": PROJECT_FILE})
    return repository


def check_requests(files: int, server: Server) -> dict[str, float]:
    notes = server.rig.folder / "check-answers"
    notes.write_text("")
    notes.chmod(0o666)
    run = server.run(Job(repository=repository_with(server.rig, files), agent_script=ASKING))
    answers = [line.split(" ", 2) for line in notes.read_text().splitlines()]
    expect(["before" in text for *_, text in answers] == [False] + [True] * 5, f"the answers were {answers}")
    expect(json.loads(server.get(f"/api/runs/{run}"))["checks"][0]["passed"], "the run has no pass")
    first, *stored = (float(end) - float(start) for start, end, _ in answers)
    return {"check-stored": median(stored), "check-run": first}
