"""What /proc says of a server's processes."""

import os
import resource
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from .checks import MIB

# Every job sets this variable, which tells its hooks and agents from the server's own processes.
WORKLOAD_MARK = "LOAD_FOLDER"
PAGE_MIB = resource.getpagesize() / MIB
FORKED_WITHOUT_EXEC = 0x40


@dataclass
class Process:
    id: int
    name: str
    cpu_seconds: float  # with those of the children that it has waited for
    resident_mib: float
    private_mib: float  # without mapped files, which the kernel can take back


def all_ids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def read(process: int, file: str) -> bytes:
    """Empty if the process has ended."""
    try:
        with open(f"/proc/{process}/{file}", "rb", buffering=0) as opened:
            return opened.read()
    except OSError:
        return b""


def program_of(process: int) -> str | None:
    with suppress(OSError):
        return os.readlink(f"/proc/{process}/exe")
    return None


def family(root: int, leaving_out: Callable[[int], bool] = lambda _: False) -> list[Process]:
    """The root first, then its descendants."""
    members, found = [root], []
    for member in members:
        head, _, tail = read(member, "stat").rpartition(b")")
        fields, pages = tail.split(), read(member, "statm").split()
        # Until a child runs a program of its own, the memory that it shows is its parent's. These two never do.
        is_own_fork = head.endswith((b"(zeroshot-reaper", b"(zeroshot-differ"))
        if fields and pages and (is_own_fork or not int(fields[6]) & FORKED_WITHOUT_EXEC):
            seconds = sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")
            resident, shared = int(pages[1]) * PAGE_MIB, int(pages[2]) * PAGE_MIB
            found.append(Process(member, head.partition(b"(")[2].decode(), seconds, resident, resident - shared))
        members += [child for child in children_of(member) if not leaving_out(child)]
    return found


def children_of(parent: int) -> list[int]:
    with suppress(OSError):
        threads = os.listdir(f"/proc/{parent}/task")
        return [int(child) for thread in threads for child in read(parent, f"task/{thread}/children").split()]
    return []


def has_mark(process: int, folder: Path) -> bool:
    return f"{WORKLOAD_MARK}={folder}\0".encode() in read(process, "environ")


def open_files(process: int) -> list[str]:
    targets = []
    for descriptor in Path(f"/proc/{process}/fd").iterdir():
        with suppress(FileNotFoundError):
            targets.append(os.readlink(descriptor))
    return targets
