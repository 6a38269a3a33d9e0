"""What each scenario of the soak is given."""

from collections.abc import Iterator
from contextlib import contextmanager

from rig import GitHost, Rig
from rig.server import Server


class Trial:
    """Gathers figures and faults. A fault does not end the scenario, so that it hides no other."""

    def __init__(self, rig: Rig) -> None:
        self.rig, self.scaled = rig, rig.scaled
        self.figures: list[str] = []
        self.faults: list[str] = []

    def server(self, *flags: str, git_host: GitHost | None = None) -> Server:
        return Server(self.rig, [self.rig.server_program, "serve", "--run-path", self.rig.env["PATH"],
                                 "--ca-file", (git_host or self.rig.git_host).certificate, *flags])

    def note(self, figure: str) -> None:
        self.figures.append(figure)

    def check(self, holds: object, fault: str) -> None:
        if not holds:
            self.faults.append(fault)

    @contextmanager
    def memory_cap(self, server: Server, mib: float, what: str = "peak") -> Iterator[None]:
        """On the private memory of all the server's own processes together."""
        with server.sampling(interval=0.1) as samples:
            yield
        fullest = max(samples, key=lambda sample: sum(process.private_mib for process in sample))
        peak = sum(process.private_mib for process in fullest)
        self.note(f"{what} {peak:,.0f} MiB")
        if peak > mib:
            largest = max(fullest, key=lambda process: process.private_mib)
            name = "the main process" if largest.id == server.id else f"a child, {largest.name}"
            self.faults.append(f"{what}: {peak:,.0f} MiB is over the cap of {mib:,.0f}; "
                               f"{largest.private_mib:,.0f} are in {name}")
