"""What people have decided about a test, such as to accept a regression.

A note is a small file that never changes, here and beside the test's runs in the store.
"""

import contextlib
import getpass
import json
import os
import re
import subprocess
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from job_wrapper.analysis.regressions import Acceptance
from job_wrapper.analysis.runs import DEFAULT_LINE
from job_wrapper.history.index import Index, outdate_overview
from job_wrapper.history.queries import storable
from job_wrapper.masking.masker import Masker
from job_wrapper.record.files import replace_file, to_json_bytes
from job_wrapper.record.home import new_run_id, path_segment
from job_wrapper.record.summary import timestamp
from job_wrapper.store.remote import RunStore
from uploaders import Location

Note = dict[str, Any]

ACCEPTANCE = "acceptance"
LONGEST_REASON = 2000
RESETS = "baseline-resets"  # the folder in which formats 1 and 2 keep acceptances
_FILE_NAME = re.compile(r"(acceptance|waiver)-\d{8}-\d{6}-\d{3}-[0-9a-f]{6}\.json")
_PEOPLE = ("BUILDKITE_BUILD_CREATOR_EMAIL", "GITHUB_ACTOR", "GITLAB_USER_LOGIN", "BUILD_USER_ID")


def add_note(index: Index, test: str, kind: str, content: Note, upload: str | None) -> Note:
    """Raises Refusal. If the store does not take the note, this machine does not keep it."""
    note = content | {
        "test": test,
        "who": content.get("who") or who(),
        "made_at": timestamp(time.time()),
    }
    if note.get("reason"):
        note["reason"] = Masker.for_environment().mask_text(note["reason"])
    file_name = f"{kind}-{new_run_id()}.json"
    if upload:
        with RunStore.for_history(upload) as store:
            store.write({store.place_of(test, file_name): to_json_bytes(note)})
    keep_notes(index, {file_name: note})
    return note


def notes_of(index: Index, test: str, kind: str) -> list[Note]:
    """The test's notes of that kind, oldest first."""
    paths = [*_folder(index, test).glob(f"{kind}-*.json")]
    if kind == ACCEPTANCE:
        paths += (index.state / RESETS / path_segment(test)).glob("*.json")
    notes = []
    for path in paths:
        with contextlib.suppress(OSError, ValueError):
            notes.append(parse_note(path.read_bytes()))
    return sorted((note for note in notes if note["test"] == test), key=lambda n: n["made_at"])


def acceptances_of(index: Index, test: str) -> list[Acceptance]:
    return [_as_acceptance(note) for note in notes_of(index, test, ACCEPTANCE)]


def name_of_note(stored: Location) -> str | None:
    """What this machine calls the note at that place, or None if it is no note."""
    folder, _, name = stored.key.rpartition("/")
    if folder.endswith(f"/{RESETS}") and name.endswith(".json"):
        return f"{ACCEPTANCE}-{path_segment(name)}"
    return name if _FILE_NAME.fullmatch(name) else None


def parse_note(content: bytes) -> Note:
    """Raises ValueError."""
    note = json.loads(content)
    if not (isinstance(note, dict) and all(type(note.get(k)) is str for k in ("test", "made_at"))):
        raise ValueError("it is not a note on a test")
    return note


def keep_notes(index: Index, notes: Mapping[str, Note]) -> None:
    for file_name, note in notes.items():
        if not (path := _folder(index, note["test"]) / file_name).exists():
            with index.writing() as database:
                path.parent.mkdir(parents=True, exist_ok=True)
                replace_file(path, json.dumps(note).encode())
                outdate_overview(database, storable(note["test"]))


def who() -> str:
    if named := next(filter(None, map(os.environ.get, _PEOPLE)), None):
        return named
    with contextlib.suppress(OSError, ValueError, subprocess.SubprocessError):
        command = ["git", "config", "user.email"]
        if email := subprocess.run(command, capture_output=True, text=True, timeout=5).stdout:
            return email.strip()
    with contextlib.suppress(OSError, KeyError):
        return getpass.getuser()
    return f"user {os.getuid()}"


def _as_acceptance(note: Note) -> Acceptance:
    # Steps that have lost their branch must not be taken for the default branch's.
    steps = note["steps"] if isinstance(note.get("steps"), list) and "line" in note else []
    return Acceptance(
        run_id=note.get("run_id"),
        position=str(note.get("position") or ""),
        line=str(note.get("line", DEFAULT_LINE)),
        environment=str(note["environment"]) if "environment" in note else None,
        metric=note.get("metric") and str(note["metric"]),
        steps=[step for step in steps if isinstance(step, dict)],
    )


def _folder(index: Index, test: str) -> Path:
    return index.state / "notes" / path_segment(test)
