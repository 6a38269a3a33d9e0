"""What the scripted model does: a hasty fix that fails the server's check, a repair, and a review that wants a test.

The edits are scripted. The verdicts follow from what the reviewers' commands print in the run's workspace.
"""

import json
import re
import sys
from typing import Any

TASK = "leap-year says that 1900 was a leap year. Fix it."

PROJECT_FILE = """\
[[checks]]
name = "examples"
run = "./check"
tests = ["/check"]
"""

HASTY_FIX = r"sed -i 's/year % 4 == 0/& \&\& year % 100 != 0/' leap-year"
REPAIR = "sed -i 's/year % 100 != 0/(& || year % 400 == 0)/' leap-year && zeroshot-check examples"
NEW_EXAMPLE = "sed -i 's/2000=yes/& 1900=no/' check"
REVIEWS = {
    "acceptance": '[ "$(./leap-year 1900)" = no ] && echo "PASS: 1900 is a common year" || echo "FAIL: 1900"',
    "code": 'grep -q 1900= check && echo "PASS: an example covers the fix" || echo "FAIL: no example has 1900"',
}
ROLES = {"server": "server", "worker": "worker", "acceptance": "acceptance review", "code": "code review"}


def instructions_in(graph: Any) -> dict[str, str]:
    """The instructions of each agent node, by its name."""
    if isinstance(graph, dict) and "instructions" in graph:
        return {graph["name"]: graph["instructions"]}
    children = graph.values() if isinstance(graph, dict) else graph if isinstance(graph, list) else ()
    return {name: text for child in children for name, text in instructions_in(child).items()}


def tell(node: str, text: str) -> None:
    sys.stdout.write(f"  {ROLES[node]:<18} {text}\n")  # one write, as the reviewers run side by side


class Story:
    def __init__(self, graph: Any) -> None:
        self.instructions = instructions_in(graph)
        self.code_verdicts: list[str] = []

    def node_of(self, prompt: str) -> str:
        """A failed check goes back into the worker's conversation, without its instructions."""
        return next((name for name, text in self.instructions.items() if text in prompt), "worker")

    def command(self, prompt: str) -> str:
        node = self.node_of(prompt)
        if node in REVIEWS:
            return REVIEWS[node]
        if "Input JSON:" not in prompt and (failure := re.search("FAIL: (.*)", prompt)):
            tell("server", f"runs the check, which fails: {failure[1]}")
            tell(node, "brings back every 400th year")
            return REPAIR
        given, _ = json.JSONDecoder().raw_decode(prompt.partition("Input JSON:\n")[2])
        if feedback := given["codeFeedback"]:
            tell(node, f'is told "{feedback}", and adds one')
            return NEW_EXAMPLE
        tell(node, "makes every 100th year a common year")
        return HASTY_FIX

    def answer(self, prompt: str, output: str) -> Any:
        node = self.node_of(prompt)
        if node not in REVIEWS:
            return None
        found = re.search(r"(PASS|FAIL): (.*)", output)
        if not found:
            raise ValueError(f"the {ROLES[node]}'s command did not run: {output}")
        verdict = "accepted" if found[1] == "PASS" else "rejected"
        tell(node, f"{verdict}: {found[2]}")
        if node == "code":
            self.code_verdicts.append(verdict)
        return {"output": None, "signals": {"verdict": verdict}, "diagnostic": {"message": found[2]}}
