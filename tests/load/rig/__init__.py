"""What the soak and the bench share. It listens only on loopback, and lives in one temporary folder."""

import argparse
import functools
import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

PROJECT = Path(__file__).resolve().parents[3]
sys.path.append(str(PROJECT / "tests/kit/python"))

from git_host import SYSTEM_PATH, GitHost, Repository


class AgentStart(NamedTuple):
    at: float
    user: int
    temporary_folder: Path


class Rig:
    def __init__(self, folder: Path, server: str, scale: float) -> None:
        self.folder, self.scale, self.programs = folder, scale, folder / "bin"
        self.programs.mkdir()
        shutil.copy(Path(__file__).with_name("codex"), self.programs)
        # A copy, which a build cannot replace in mid-run, and which every run's user can reach.
        self.server_program = Path(shutil.copy(server, folder / "zeroshot-target"))
        self.git_host = GitHost(folder)
        self.repository = self.git_host.publish("small", commits=1)
        self.env = {"HOME": str(folder), "LANG": "C.UTF-8", "PATH": f"{self.programs}:{SYSTEM_PATH}"}
        self._starts = folder / "agent-starts"
        self._starts.touch()
        self._starts.chmod(0o666)

    def scaled(self, full: int, at_least: int = 1) -> int:
        return max(at_least, round(full * self.scale))

    @functools.cached_property
    def official_program(self) -> Path:
        tools = subprocess.check_output([PROJECT / "tests/install-tools"], text=True).strip()
        return Path(tools, "bin/zeroshot").resolve()

    def take_agent_starts(self) -> list[AgentStart]:
        """Those since the last call, in order."""
        notes = [line.split(" ", 2) for line in self._starts.read_text().splitlines()]
        os.truncate(self._starts, 0)
        return sorted(AgentStart(float(at), int(user), Path(folder)) for at, user, folder in notes)


def command_line(description: str | None, what: str, names: Iterable[str]) -> argparse.ArgumentParser:
    known = list(names)

    def name(given: str) -> str:
        if given not in known:
            raise argparse.ArgumentTypeError(f"{given} is none of {', '.join(known)}")
        return given

    def program(given: str) -> str:
        if found := shutil.which(given):
            return found
        raise argparse.ArgumentTypeError(f"{given} is not a program; `cargo build --release` makes one")

    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", type=name, metavar=what, help=f"default: all of {', '.join(known)}")
    parser.add_argument("--server", type=program, metavar="PROGRAM",
                        default=str(PROJECT / "target/release/zeroshot-target"),
                        help="the zeroshot-target to run (default: this checkout's release build)")
    parser.add_argument("--scale", type=float, metavar="X", default=1, help="multiplies the work (default: 1)")
    return parser


@contextmanager
def assembled(options: argparse.Namespace) -> Iterator[Rig]:
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    # Under root, runs have other user IDs and must reach their workspace: $TMPDIR may be private.
    os.umask(0o022)
    try:
        with tempfile.TemporaryDirectory(prefix="zeroshot-load.", dir="/var/tmp") as folder:
            os.chmod(folder, 0o711)
            yield Rig(Path(folder), options.server, options.scale)
    except KeyboardInterrupt:
        sys.exit(130)
