"""A run's durable record: each round's charges, committed in one transaction with the state that it produced.

Format 1 is an SQLite file (`PRAGMA user_version`), readable by its owner alone:

    header      one row of JSON: the population, the accounts, and the run's own description
    rounds      round, the cohort (little-endian int64; NULL where it is secret and not needed), metrics as JSON
    charges     round, account, the event as JSON, who pays (int64; NULL is everyone)
    checkpoint  the latest state, in parts, with the CRC-32 of each

Rows of `header` and `charges` carry a CRC-32 too, since SQLite does not notice a changed byte inside a value.
"""

import contextlib
import dataclasses
import json
import sqlite3
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedpriv.accounting import events
from fedpriv.accounting.accounts import Account, Balance, Charge, Guarantee
from fedpriv.core.errors import InputError, RunError
from fedpriv.core.files import atomic_path

FILE = "ledger.sqlite"
FORMAT = 1
_PART_BYTES = 1 << 26  # SQLite limits the size of one value
_TABLES = """
CREATE TABLE header (body TEXT NOT NULL, crc INTEGER NOT NULL);
CREATE TABLE rounds (round INTEGER PRIMARY KEY, cohort BLOB, metrics TEXT NOT NULL, charges INTEGER NOT NULL);
CREATE TABLE charges (
    round INTEGER NOT NULL, account TEXT NOT NULL, event TEXT NOT NULL, clients BLOB, crc INTEGER NOT NULL
);
CREATE TABLE checkpoint (part INTEGER PRIMARY KEY, body BLOB NOT NULL, crc INTEGER NOT NULL);
"""


class Ledger:
    """Every ε that fedpriv reports is derived from one of these. Charges are never changed or removed."""

    def __init__(self, path: Path) -> None:
        """Open a ledger and replay it."""
        if not path.is_file():
            raise InputError(f"{path.parent} is not a run folder: it has no {path.name}.")
        self.path = path
        self.rounds = 0
        with self._reading():
            self._db = _connect(path)
            try:
                self._replay()
            except BaseException:
                self._db.close()
                raise

    @classmethod
    def create(
        cls, path: Path, population: int, accounts: Sequence[Account], run: Mapping[str, Any], state: bytes
    ) -> "Ledger":
        """The file appears whole or not at all."""
        header = {"population": population, "accounts": [dataclasses.asdict(a) for a in accounts], "run": run}
        body = json.dumps(header)
        with (
            _writing(path),
            atomic_path(path, private=True, durable=True) as draft,
            contextlib.closing(_connect(draft)) as db,
        ):
            db.executescript(f"PRAGMA page_size=16384; BEGIN; {_TABLES} PRAGMA user_version={FORMAT};")
            db.execute("INSERT INTO header VALUES (?, ?)", (body, _crc(body)))
            _store(db, state)
            db.execute("COMMIT")
        return cls(path)

    def close(self) -> None:
        with contextlib.suppress(sqlite3.Error):
            self._db.execute("PRAGMA journal_mode=DELETE")  # removes the kept journal
        self._db.close()

    def __enter__(self) -> "Ledger":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def guarantees(self) -> list[Guarantee]:
        return [guarantee for balance in self.balances.values() for guarantee in balance.guarantees()]

    def after(self, charges: Sequence[Charge]) -> list[Balance]:
        """The balances that these charges would leave."""
        return [
            balance.after(charge for charge in charges if charge.account == name)
            for name, balance in self.balances.items()
        ]

    def allows(self, charges: Sequence[Charge]) -> bool:
        return all(balance.within_cap() for balance in self.after(charges))

    def commit(
        self,
        charges: Sequence[Charge],
        cohort: np.ndarray | None,
        metrics: Mapping[str, Any],
        state: bytes | None,
    ) -> None:
        """Durably add the next round. `state=None` keeps the last checkpoint: see `settle`."""
        if not self.allows(charges):
            raise RunError(
                "This round's charge would pass the privacy budget, so nothing of it was released."
            )
        number = self.rounds + 1
        with self._transaction():
            row = (number, _pack(cohort), json.dumps(metrics), len(charges))
            self._db.execute("INSERT INTO rounds VALUES (?, ?, ?, ?)", row)
            for charge in charges:
                values = (number, charge.account, events.to_json(charge.event), _pack(charge.clients))
                self._db.execute("INSERT INTO charges VALUES (?, ?, ?, ?, ?)", (*values, _crc(*values)))
            if state is not None:
                _store(self._db, state)
        self.rounds = number
        for charge in charges:
            self.balances[charge.account].add(charge)

    def settle(self, metrics: Mapping[str, Any], state: bytes) -> None:
        """Give its result to the last round, which was charged before it ran."""
        with self._transaction():
            self._db.execute("UPDATE rounds SET metrics=? WHERE round=?", (json.dumps(metrics), self.rounds))
            _store(self._db, state)

    def checkpoint(self) -> bytes:
        with self._reading():
            parts = self._db.execute("SELECT body, crc FROM checkpoint ORDER BY part").fetchall()
            if not parts or any(zlib.crc32(body) != crc for body, crc in parts):
                raise ValueError(
                    "its checkpoint fails its checksum; `fedpriv ledger` still reads the charges"
                )
            return b"".join(body for body, _ in parts)

    def metrics(self) -> list[dict[str, Any]]:
        with self._reading():
            return [
                json.loads(row[0]) for row in self._db.execute("SELECT metrics FROM rounds ORDER BY round")
            ]

    def cohorts(self) -> Iterator[tuple[int, np.ndarray]]:
        """Each round whose cohort was recorded."""
        with self._reading():
            for number, cohort in self._db.execute(
                "SELECT round, cohort FROM rounds ORDER BY round"
            ).fetchall():
                if cohort is not None:
                    yield number, np.frombuffer(cohort, "<i8")

    def _replay(self) -> None:
        self._db.execute("BEGIN")  # one snapshot, even while the run goes on
        (version,) = self._db.execute("PRAGMA user_version").fetchone()
        if version > FORMAT:
            raise InputError(f"{self.path} has format {version}, from a newer fedpriv: upgrade to read it.")
        body, crc = self._db.execute("SELECT body, crc FROM header").fetchone()
        if _crc(body) != crc:
            raise ValueError("its header fails its checksum")
        header = json.loads(body)
        self.population: int = header["population"]
        self.run: dict[str, Any] = header["run"]
        accounts = [
            Account(**{**terms, "observers": tuple(terms["observers"])}) for terms in header["accounts"]
        ]
        self.balances = {account.name: Balance(account, self.population) for account in accounts}
        rows = self._db.execute("SELECT round, account, event, clients, crc FROM charges ORDER BY rowid")
        seen = 0
        for number, account, event, clients, crc in rows:
            if _crc(number, account, event, clients) != crc:
                raise ValueError(f"a charge of round {number} fails its checksum")
            payers = None if clients is None else np.frombuffer(clients, "<i8")
            self.balances[account].add(Charge(account, events.from_json(event), payers))
            seen += 1
        count, last, due = self._db.execute(
            "SELECT count(*), max(round), sum(charges) FROM rounds"
        ).fetchone()
        if count != (last or 0) or seen != (due or 0):
            raise ValueError("rounds or charges are missing")
        self.rounds = count
        self._db.execute("COMMIT")

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except (sqlite3.Error, ValueError, TypeError, LookupError, AttributeError) as error:
            raise InputError(
                f"{self.path} cannot be read ({error}). Restore it from its latest copy, or start a new run and "
                "count this run's whole budget as spent."
            ) from None

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[None]:
        with _writing(self.path):
            # Keeping the journal file between commits halves their cost.
            self._db.execute("PRAGMA journal_mode=PERSIST")
            self._db.execute("BEGIN IMMEDIATE")
            try:
                yield
                self._db.execute("COMMIT")
            finally:
                if self._db.in_transaction:
                    self._db.execute("ROLLBACK")


def _connect(path: Path) -> sqlite3.Connection:
    db = sqlite3.connect(path, isolation_level=None, timeout=30)
    db.execute("PRAGMA synchronous=EXTRA")
    db.execute("PRAGMA secure_delete=ON")  # a replaced checkpoint may have held secret noise
    db.execute("PRAGMA trusted_schema=OFF")
    return db


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, OSError) as error:
        raise RunError(
            f"Could not write {path} ({error}). The last committed round is intact: free some space, "
            f"then continue with resume={path.parent}."
        ) from error


def _store(db: sqlite3.Connection, state: bytes) -> None:
    view = memoryview(state)
    parts = [view[start : start + _PART_BYTES] for start in range(0, len(view) or 1, _PART_BYTES)]
    for index, part in enumerate(parts):
        row = (part, zlib.crc32(part), index)
        if not db.execute("UPDATE checkpoint SET body=?, crc=? WHERE part=?", row).rowcount:
            db.execute("INSERT INTO checkpoint (body, crc, part) VALUES (?, ?, ?)", row)
    db.execute("DELETE FROM checkpoint WHERE part >= ?", (len(parts),))


def _pack(clients: np.ndarray | None) -> bytes | None:
    return None if clients is None else clients.astype("<i8").tobytes()


def _crc(*values: int | str | bytes | None) -> int:
    return zlib.crc32(b"|".join(v if isinstance(v, bytes) else str(v).encode() for v in values))
