"""Keeping waivers among a test's notes. A note never changes, so a newer one ends it."""

import contextlib
import time
from dataclasses import asdict

from pydantic import TypeAdapter, ValidationError

from job_wrapper.analysis.release import Waiver
from job_wrapper.history.index import Index
from job_wrapper.history.notes import add_note, notes_of, who
from job_wrapper.record.home import new_run_id
from job_wrapper.record.summary import timestamp

MOST_DAYS = 366

_KIND = "waiver"
_WAIVER = TypeAdapter(Waiver)


def waivers_of(index: Index, test: str, *, only_shared: bool = False) -> list[Waiver]:
    """The waivers in force, the longest lasting first.

    `only_shared` keeps those in a store, so that every machine gets the same ones.
    """
    waivers = []
    for note in notes_of(index, test, _KIND):
        with contextlib.suppress(ValidationError):  # a damaged note waives nothing
            waivers.append(_WAIVER.validate_python(note))
    known = [each for each in waivers if each.is_shared or not only_shared]
    replaced = {each for waiver in known for each in waiver.replaces}
    now = timestamp(time.time())
    in_force = (each for each in known if each.until > now and each.id not in replaced)
    return sorted(in_force, key=lambda each: each.until, reverse=True)


def waive(
    index: Index,
    test: str,
    reason: str,
    seconds: float,
    branch: str | None,
    upload: str | None,
    by: str | None = None,
) -> Waiver:
    """Add a waiver, which replaces the test's waiver for the same branch. Raises Refusal."""
    earlier = waivers_of(index, test, only_shared=bool(upload))
    replaced = [each for each in earlier if each.branch == branch]
    return _add(index, test, reason, time.time() + seconds, branch, replaced, upload, by)


def end_waivers(
    index: Index,
    test: str,
    reason: str,
    branch: str | None,
    upload: str | None,
    by: str | None = None,
) -> list[Waiver]:
    """End the test's waivers, or those for one branch, and return them. Raises Refusal."""
    earlier = waivers_of(index, test, only_shared=bool(upload))
    if ended := [each for each in earlier if branch in (None, each.branch)]:
        # Its own end is in 1970, so that it waives nothing on a machine whose clock is behind.
        _add(index, test, reason, 0, branch, ended, upload, by)
    return ended


def _add(
    index: Index,
    test: str,
    reason: str,
    until: float,
    branch: str | None,
    replaced: list[Waiver],
    upload: str | None,
    by: str | None,
) -> Waiver:
    waiver = Waiver(
        id=new_run_id(),
        test=test,
        reason=reason,
        who=by or who(),
        made_at=timestamp(time.time()),
        until=timestamp(until),
        branch=branch,
        replaces=tuple(each.id for each in replaced),
        is_shared=bool(upload),
    )
    add_note(index, test, _KIND, asdict(waiver), upload)
    return waiver
