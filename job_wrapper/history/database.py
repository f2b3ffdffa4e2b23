"""The index's SQLite file: its schema, and opening it safely."""

import contextlib
import fcntl
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from job_wrapper.errors import Refusal

_WAIT_SECONDS = 60
MOST_VARIABLES = 999  # in one statement, before SQLite 3.32
# For WITHOUT ROWID. No query may use the JSON functions, which are optional before 3.38.
_OLDEST_SQLITE = (3, 8, 2)

# Step N takes a file from version N to N + 1. Released steps never change. To have every run read
# again, a step can `DELETE FROM folders` and `DELETE FROM listing`.
MIGRATIONS: tuple[str, ...] = (
    """
    CREATE TABLE runs (
        run_id TEXT PRIMARY KEY, name TEXT NOT NULL, position TEXT NOT NULL, kind TEXT NOT NULL,
        status TEXT NOT NULL, outcome TEXT, exit_code INTEGER, reason TEXT,
        started_at TEXT, finished_at TEXT, seconds REAL, label TEXT, team TEXT,
        stable INTEGER NOT NULL, smoke INTEGER NOT NULL, backend TEXT, environment TEXT NOT NULL,
        git_commit TEXT, attempt INTEGER, parent TEXT, ingested_from TEXT, uri TEXT
    );
    CREATE INDEX runs_in_order ON runs (kind, position);
    CREATE INDEX runs_by_name ON runs (kind, name, position);
    CREATE INDEX runs_by_environment ON runs (kind, name, environment, position);
    CREATE INDEX runs_by_status ON runs (kind, status, position);
    CREATE INDEX runs_by_team ON runs (kind, team, position) WHERE team IS NOT NULL;
    CREATE INDEX runs_by_backend ON runs (kind, backend, position) WHERE backend IS NOT NULL;
    CREATE INDEX runs_by_label ON runs (kind, label, position) WHERE label IS NOT NULL;
    CREATE TABLE details (run_id TEXT PRIMARY KEY, measurements TEXT, summary TEXT);
    CREATE TABLE overviews (name TEXT PRIMARY KEY, overview TEXT);
    CREATE TABLE folders (name TEXT PRIMARY KEY, stamp INTEGER, is_settled INTEGER) WITHOUT ROWID;
    CREATE INDEX unsettled_folders ON folders (name) WHERE NOT is_settled;
    CREATE TABLE listing (stamp INTEGER)
    """,
    """
    ALTER TABLE runs ADD COLUMN rerun_of TEXT;
    DELETE FROM runs; DELETE FROM details; DELETE FROM overviews;
    DELETE FROM folders; DELETE FROM listing
    """,
)


@contextlib.contextmanager
def connect(path: Path, *, writing: bool = False) -> Iterator[sqlite3.Connection]:
    """One transaction. A file that is missing or damaged is made anew, and starts empty."""
    if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
        needed = ".".join(map(str, _OLDEST_SQLITE))
        raise Refusal(f"history needs SQLite {needed}; this Python has {sqlite3.sqlite_version}")
    try:
        with contextlib.closing(_open(path)) as database:
            database.execute("BEGIN IMMEDIATE" if writing else "BEGIN")
            yield database
            database.execute("COMMIT")
    except sqlite3.Error as error:
        if _is_damage(error):
            discard(path)
            raise Refusal(f"{path} was damaged, and will be rebuilt; try again") from None
        # WAL mode needs shared memory and locks, and these are what it says without them.
        is_remote = str(error) in ("disk I/O error", "locking protocol")
        hint = "; if that is a network disk, set JOB_WRAPPER_HOME to a local one" * is_remote
        raise Refusal(f"the index {path} cannot be used: {error}{hint}") from None


def discard(path: Path) -> None:
    for suffix in ("", "-wal", "-shm"):
        Path(f"{path}{suffix}").unlink(missing_ok=True)


def _open(path: Path) -> sqlite3.Connection:
    with contextlib.suppress(sqlite3.Error), contextlib.ExitStack() as stack:
        database = stack.enter_context(contextlib.closing(_connection(path)))
        if _version(database) == len(MIGRATIONS):
            database.execute("PRAGMA synchronous = NORMAL")
            stack.pop_all()
            return database
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # SQLite does not wait its turn to change the journal mode.
        with path.with_suffix(".lock").open("ab") as lock:
            with contextlib.suppress(OSError):  # some network file systems have no locks
                fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                _migrate(path)
            except sqlite3.Error as error:
                if not _is_damage(error):
                    raise
                discard(path)
                _migrate(path)
    except OSError as error:
        raise Refusal(f"cannot write {path}: {error.strerror}; set JOB_WRAPPER_HOME") from None
    return _connection(path)


def _migrate(path: Path) -> None:
    with contextlib.closing(_connection(path)) as database:
        if (version := _version(database)) > len(MIGRATIONS):
            raise Refusal(f"{path} was made by a newer job-wrapper; upgrade, or delete that file")
        database.execute("PRAGMA journal_mode = WAL")
        for number, step in enumerate(MIGRATIONS[version:], version + 1):
            database.executescript(
                f"BEGIN IMMEDIATE; {step}; PRAGMA user_version = {number}; COMMIT"
            )


def _connection(path: Path) -> sqlite3.Connection:
    return sqlite3.connect(path, timeout=_WAIT_SECONDS, isolation_level=None)


def _version(database: sqlite3.Connection) -> int:
    return int(database.execute("PRAGMA user_version").fetchone()[0])


def _is_damage(error: sqlite3.Error) -> bool:
    # Being locked, full or read-only raises a subclass.
    return type(error) is sqlite3.DatabaseError
