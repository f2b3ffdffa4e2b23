"""The index's SQLite file: its schema, and opening it safely."""

import contextlib
import fcntl
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from job_wrapper.errors import Refusal

# Raise it with any change to the schema or to what a row means. The index holds nothing that the
# run folders, the store and the list of pruned runs do not, so a file of another
# version is simply made anew.
VERSION = 7
TABLES = ("runs", "details", "overviews", "revisions", "checkpoints", "shelves", "folders", "marks")
_WAIT_SECONDS = 60
_SIGNS_OF_DAMAGE = ("no such table", "Could not decode", "unsupported file format")
# A run's `source` is null if its folder is here, and else says where its entry came from.
_SCHEMA = """
    CREATE TABLE runs (
        run_id TEXT PRIMARY KEY, name TEXT NOT NULL, position TEXT NOT NULL, kind TEXT NOT NULL,
        status TEXT NOT NULL, outcome TEXT, exit_code INTEGER, reason TEXT,
        started_at TEXT, finished_at TEXT, seconds REAL, label TEXT, team TEXT,
        stable INTEGER NOT NULL, smoke INTEGER NOT NULL, backend TEXT, environment TEXT NOT NULL,
        git_commit TEXT, attempt INTEGER, parent TEXT, ingested_from TEXT, uri TEXT, rerun_of TEXT,
        branch TEXT, pull_request TEXT, is_dirty INTEGER NOT NULL, time_limit REAL,
        line TEXT NOT NULL, base TEXT NOT NULL, build TEXT, only_regressed INTEGER NOT NULL,
        reused_stages TEXT NOT NULL, has_details INTEGER NOT NULL, invocation TEXT,
        source TEXT, progress INTEGER NOT NULL, checksum INTEGER NOT NULL
    );
    CREATE INDEX runs_by_name ON runs (kind, name, position);
    CREATE INDEX runs_by_source ON runs (source) WHERE source IS NOT NULL;
    CREATE TABLE details (run_id TEXT PRIMARY KEY, measurements TEXT, summary TEXT);
    CREATE TABLE overviews (name TEXT, line TEXT, overview TEXT, PRIMARY KEY (name, line));
    CREATE TABLE revisions (name TEXT PRIMARY KEY, revision INTEGER) WITHOUT ROWID;
    CREATE TABLE checkpoints (name TEXT, digest TEXT, series TEXT, state TEXT);
    CREATE UNIQUE INDEX checkpoints_by_digest ON checkpoints (name, digest);
    CREATE TABLE shelves (uri TEXT PRIMARY KEY, fingerprint TEXT);
    CREATE TABLE folders (name TEXT PRIMARY KEY, stamp INTEGER, is_settled INTEGER) WITHOUT ROWID;
    CREATE INDEX unsettled_folders ON folders (name) WHERE NOT is_settled;
    CREATE TABLE marks (name TEXT PRIMARY KEY, value INTEGER);
    CREATE TABLE identity AS SELECT hex(randomblob(8)) AS value
"""
# These serve lists that go across tests. Only the dashboard has those, and they would double the
# time that a fresh agent takes to fill its index.
FOR_BROWSING = (
    "runs_in_order ON runs (kind, position)",
    "runs_by_status ON runs (kind, status, position)",
    "runs_by_team ON runs (kind, team, position) WHERE team IS NOT NULL",
    "runs_by_backend ON runs (kind, backend, position) WHERE backend IS NOT NULL",
    "runs_by_label ON runs (kind, label, position) WHERE label IS NOT NULL",
    "runs_by_version ON runs (kind, line, label, git_commit, position, started_at, branch)",
)

# These change no value. Without them, the search for an adapter is a third of the cost of a row.
sqlite3.register_adapter(bool, int)
sqlite3.register_adapter(type(None), lambda _: None)


class Damaged(Refusal):
    """The index was unsound and has been thrown away, so a second try starts from nothing."""


@contextlib.contextmanager
def connect(path: Path, *, writing: bool = False) -> Iterator[sqlite3.Connection]:
    """One transaction. A file that is missing, damaged or of another version starts empty."""
    try:
        with contextlib.closing(_open(path) or _create(path)) as database:
            database.execute("PRAGMA synchronous = NORMAL")
            database.execute("PRAGMA cache_size = -20000")
            database.execute("BEGIN IMMEDIATE" if writing else "BEGIN")
            yield database
            database.execute("COMMIT")
    except sqlite3.Error as error:
        if _is_damage(error):
            _discard(path)
            raise Damaged(f"{path} was damaged, and will be rebuilt; try again") from None
        # WAL mode needs shared memory and locks, and these are what it says without them.
        is_remote = str(error) in ("disk I/O error", "locking protocol")
        hint = "; if that is a network disk, set JOB_WRAPPER_HOME to a local one" * is_remote
        raise Refusal(f"the index {path} cannot be used: {error}{hint}") from None
    except OSError as error:
        raise Refusal(f"cannot write {path}: {error.strerror}; set JOB_WRAPPER_HOME") from None


@contextlib.contextmanager
def held_open(path: Path) -> Iterator[None]:
    """SQLite sets up and removes two more files each time that the last connection closes."""
    database = None
    with contextlib.suppress(sqlite3.Error, OSError):
        database = _open(path)
    with contextlib.closing(database) if database else contextlib.nullcontext():
        yield


def _open(path: Path) -> sqlite3.Connection | None:
    """Open the file, or return None unless it is a sound index of this version."""
    if not path.exists():
        return None
    database = sqlite3.connect(path, timeout=_WAIT_SECONDS, isolation_level=None)
    try:
        if database.execute("PRAGMA user_version").fetchone() == (VERSION,):
            return database
    except sqlite3.Error as error:
        if not _is_damage(error):
            raise
    database.close()
    return None


def _create(path: Path) -> sqlite3.Connection:
    """The file is made under another name, so that nobody can open half of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_suffix(".lock").open("ab") as lock:
        with contextlib.suppress(OSError):  # some network file systems have no locks
            fcntl.flock(lock, fcntl.LOCK_EX)
        if database := _open(path):  # another process made it while we waited
            return database
        _discard(path)
        _discard(new := path.with_suffix(".new"))
        with contextlib.closing(sqlite3.connect(new)) as database:
            database.executescript(
                "PRAGMA page_size = 16384;"
                f"BEGIN; {_SCHEMA}; PRAGMA user_version = {VERSION}; COMMIT;"
                "PRAGMA journal_mode = WAL"
            )
        new.replace(path)
        return sqlite3.connect(path, timeout=_WAIT_SECONDS, isolation_level=None)


def _discard(path: Path) -> None:
    for suffix in ("", "-wal", "-shm"):
        Path(f"{path}{suffix}").unlink(missing_ok=True)


def _is_damage(error: sqlite3.Error) -> bool:
    # Being locked, full or read-only raises a subclass.
    return type(error) is sqlite3.DatabaseError or str(error).startswith(_SIGNS_OF_DAMAGE)
