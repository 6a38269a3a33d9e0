"""Jobs that cannot share a machine, and the scripted model that holds their agents until it is told to go on."""

import re
import threading

SETUP = r"""
cd "$(mktemp -d)"
install -d -m 755 tool tool/DEBIAN tool/usr tool/usr/bin
printf 'Package: tool\nVersion: %s\nArchitecture: all\nMaintainer: none\nDescription: A tool\n' "$VERSION" \
  >tool/DEBIAN/control
printf '#!/bin/sh\necho %s\n' "$VERSION" >tool/usr/bin/tool
chmod 755 tool/usr/bin/tool
dpkg-deb --build tool
dpkg --install tool.deb
"""

# Beside the service, a counter logs a numbered line for as long as the run lives.
STARTUP = r"""
mkdir service
cd service
echo "$VERSION" >version
python3 -m http.server --bind 127.0.0.1 3000 >/dev/null 2>&1 &
for ((n = 1; ; n++)); do echo "count $n"; echo >>counted; sleep 0.05; done &
curl --silent --noproxy '*' --retry 60 --retry-delay 1 --retry-connrefused --output /dev/null 127.0.0.1:3000/version
"""

# It first waits for the counter, so that lines are surely logged between the command's start and its end.
COMMAND = r"""
goal=$(($(wc -l <service/counted) + 20))
until [ "$(wc -l <service/counted)" -ge $goal ]; do sleep 0.05; done
echo "tool=$(tool) service=$(curl --silent --noproxy '*' 127.0.0.1:3000/version) counted=$goal"
"""


class Job:
    """Installs its own version of one package, and serves that number on port 3000."""

    def __init__(self, version: int) -> None:
        self.version = version
        self.task = f"Use version {version} of the tool."
        self.environment = {"setup": SETUP, "startup": STARTUP, "variables": {"VERSION": str(version)}}
        self.has_asked = threading.Event()
        self.output: str | None = None

    def findings(self) -> dict[str, int]:
        """What the agent's command printed."""
        return {name: int(value) for name, value in re.findall(r"(tool|service|counted)=(\d+)", self.output or "")}


class HeldAgents:
    def __init__(self, jobs: list[Job]) -> None:
        self.jobs = jobs
        self.may_work = threading.Event()
        self.may_finish = threading.Event()

    def job_of(self, prompt: str) -> Job:
        return next(job for job in self.jobs if job.task in prompt)

    def command(self, prompt: str) -> str:
        self.job_of(prompt).has_asked.set()
        self.may_work.wait()
        return COMMAND

    def answer(self, prompt: str, output: str) -> None:
        self.job_of(prompt).output = output
        self.may_finish.wait()
