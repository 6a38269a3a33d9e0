"""Expecting, waiting and timing."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

TIMEOUT_SECONDS = 600
MIB = 1 << 20

Item = TypeVar("Item")
Result = TypeVar("Result")


class WrongResult(Exception):
    pass


def expect(holds: object, message: str) -> None:
    if not holds:
        raise WrongResult(message)


def comes_true(condition: Callable[[], object], seconds: float, interval: float = 0.05) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(interval)
    return True


def together(work: Callable[[Item], Result], items: Iterable[Item], at_once: int) -> list[Result]:
    pool = ThreadPoolExecutor(at_once)
    try:
        return list(pool.map(work, items))
    finally:
        # After a failure, the others may be waiting for a server that has yet to be stopped.
        pool.shutdown(wait=False, cancel_futures=True)


@contextmanager
def repeating(work: Callable[[], object], interval: float) -> Iterator[None]:
    """Does the work in the background, and once more at the end. Its failure is raised here."""
    done, failures = threading.Event(), []

    def repeat() -> None:
        try:
            while not done.wait(interval):
                work()
        except Exception as error:
            failures.append(error)

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
    thread.join()
    if failures:
        raise failures[0]
    work()


def timed(work: Callable[[], Result]) -> tuple[float, Result]:
    """The seconds that it took, and its result."""
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def describe(error: Exception) -> str:
    return str(error) if isinstance(error, WrongResult) else f"{type(error).__name__}: {error}"
