"""Fills a stopped server's ledger with copies of a real run."""

import sqlite3

from .server import Server


def copy_id(number: int) -> str:
    return f"01900000-0000-7000-8000-{number:012}"


def open_ledger(server: Server) -> sqlite3.Connection:
    ledger = sqlite3.connect(server.storage / "ledger/ledger.sqlite")
    ledger.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA cache_size = -200000")
    return ledger


def copy_run(ledger: sqlite3.Connection, run: str, numbers: range, word: str) -> None:
    def copy(table: str, original: str, **changes: str) -> None:
        columns = [name for _, name, *_ in ledger.execute(f"PRAGMA table_info({table})")]
        values = [changes.get(column, f"original.{column}") for column in columns]
        ledger.execute(
            f"INSERT INTO {table} ({', '.join(columns)}) SELECT {', '.join(values)} "
            f"FROM copies CROSS JOIN {table} AS original WHERE original.{original}",
            {"run": run},
        )

    ledger.execute("CREATE TEMPORARY TABLE copies (id, title)")
    names = ((copy_id(number), f"{word} {number}") for number in numbers)
    ledger.executemany("INSERT INTO copies VALUES (?, ?)", names)
    copy("runs", "id = :run", number="NULL", id="copies.id", chain="copies.id", title="copies.title", is_discarded="1")
    copy("submissions", "chain = :run", chain="copies.id", key="copies.id")
    copy(
        "events",
        "run = (SELECT number FROM runs WHERE id = :run)",
        run="(SELECT number FROM runs WHERE id = copies.id)",
    )
    ledger.execute("DROP TABLE copies")
