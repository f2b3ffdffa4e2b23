"""Building a baseline from the index: which builds are in it, and going through them.

Time accepts no regression, so a baseline follows from all of its builds since the first. A
checkpoint saves going through them again. It is named by a digest of all that went into it, so one
from any machine can be used, and a run that arrives late simply makes it match no more. The
newest few are kept, and for good one at each milestone, so that the past is as quick to look at.
"""

import contextlib
import hashlib
import json
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from job_wrapper.analysis import steps
from job_wrapper.analysis.regressions import Acceptance, Baseline, Point
from job_wrapper.analysis.runs import DEFAULT_LINE, PASSES, Numbers, Run, rebuilds, without_details
from job_wrapper.history.index import Index
from job_wrapper.history.notes import acceptances_of
from job_wrapper.history.queries import RAN_THROUGH, Filter, select_numbers, select_runs

BUILDS_A_MILESTONE = 20
_CHECKPOINTS_A_SERIES = 5


class Checkpoint(NamedTuple):
    name: str
    digest: str
    series: str
    state: str


class _Copy(NamedTuple):
    """One run of a build. Its first fields are those of a point."""

    run_id: str
    label: str | None
    started_at: str | None
    git_commit: str | None
    passed: bool
    reused_stages: str
    position: str
    build: str | None
    checksum: int


_COPY = ", ".join(_Copy._fields).replace("passed", f"status IN {PASSES}")


@dataclass(slots=True)
class Build:
    copies: list[_Copy]  # oldest first
    position: str
    accepted: tuple[str | None, ...] = ()

    @property
    def run_ids(self) -> list[str]:
        return [copy.run_id for copy in self.copies]

    def point(self) -> Point:
        point = Point(*self.copies[-1][:6], self.accepted)
        if len(self.copies) > 1:
            return point._replace(passed=all(copy.passed for copy in self.copies))
        return point


class Replay:
    """Makes baselines within one transaction. The caller keeps the checkpoints in `made`."""

    def __init__(self, index: Index, database: sqlite3.Connection) -> None:
        self.index, self.database = index, database
        self.made: list[Checkpoint] = []
        self.latest: Checkpoint | None = None  # the one that the last baseline was good for

    def baseline_before(self, run: Run, until: str | None = None) -> Baseline:
        """What a run is judged on. Its own build is left out, unless that was accepted."""
        builds = self._line(run, run.line, run.base, until, without=run.run_id)
        rest = [b for b in builds if b.accepted or not run.build or b.copies[0].build != run.build]
        return self.baseline(run, rest)

    def baseline_through(self, run: Run, until: str | None = None) -> Baseline:
        return self.baseline(run, self.builds_through(run, until))

    def builds_through(self, run: Run, until: str | None = None) -> list[Build]:
        """The builds on the run's branch and environment that began by that position."""
        return self._line(run, run.line, run.base, until)

    def accepted_at(self, run: Run) -> tuple[str | None, ...]:
        found = (b.accepted for b in self._own(run, run.line, "") if run.run_id in b.run_ids)
        return next(found, ())

    def newest_of_each_environment(
        self, wanted: Filter, until: str | None = None, smoke: bool = True
    ) -> list[Run]:
        """Only runs of committed code that got to their end count. The newest comes first."""
        condition, values = wanted.condition(until and f"{until} ")
        condition += f" AND {RAN_THROUGH} AND NOT is_dirty AND smoke <= {int(smoke)}"
        query = f"SELECT environment, run_id FROM runs WHERE {condition} ORDER BY position"
        newest = dict(self.database.execute(query, values)).values()
        runs = [select_runs(self.database, "run_id = ?", [run_id], 1)[0] for run_id in newest]
        runs.sort(key=lambda run: run.position, reverse=True)
        # Older records say less of the same machines, and the newer ones carry on their series.
        carried_on = {without_details(run.environment) for run in runs if run.has_details}
        return [run for run in runs if run.has_details or run.environment not in carried_on]

    def numbers(self, build: Build) -> Numbers:
        return select_numbers(self.database, build.run_ids)

    def baseline(self, like: Run, builds: Sequence[Build]) -> Baseline:
        """The checkpoint is from before the newest build, which may yet get copies."""
        points = [build.point() for build in builds]
        done, self.latest = self._furthest_checkpoint(like.name, builds[:-1])
        state = json.loads(self.latest.state) if self.latest else None
        baseline = Baseline(like.name, like.environment, points[:done], state)
        for at in range(done, len(builds)):
            is_milestone = at % BUILDS_A_MILESTONE == 0
            if done < at and (is_milestone or at == len(builds) - 1):
                text = json.dumps(baseline.state(), separators=(",", ":"))
                # In a series of its own, a milestone is not pushed out by newer checkpoints.
                series = f"{like.line}\n{like.environment}" + f"\n{at}" * is_milestone
                self.latest = Checkpoint(like.name, _digest(builds[:at]), series, text)
                self.made.append(self.latest)
            baseline.add(points[at], self.numbers(builds[at]))
        return baseline

    def _furthest_checkpoint(
        self, name: str, builds: Sequence[Build]
    ) -> tuple[int, Checkpoint | None]:
        query = "SELECT digest FROM checkpoints WHERE name = ?"
        held = {digest for (digest,) in self.database.execute(query, [name])}
        for count in sorted({int(each.partition(" ")[0]) for each in held}, reverse=True):
            if count <= len(builds) and (digest := _digest(builds[:count])) in held:
                query = "SELECT * FROM checkpoints WHERE name = ? AND digest = ?"
                return count, Checkpoint(*self.database.execute(query, [name, digest]).fetchone())
        return 0, None

    def _line(
        self, like: Run, line: str, base: str, until: str | None, without: str = ""
    ) -> list[Build]:
        own = [b for b in self._own(like, line, without) if not until or b.position <= until]
        # A rebuild of an old commit says nothing of its branch today, and counts only for itself.
        is_late = rebuilds(build.copies[0].git_commit for build in own)
        own = [
            b
            for b in own
            if not next(is_late) or b.accepted or (until and like.run_id in b.run_ids)
        ]
        if line == DEFAULT_LINE:
            return own
        # A pull request is to be merged into its base as that is now. Another branch, such as a
        # release's, has left its base behind.
        if own and not (like.pull_request and line == like.line):
            until = own[0].position
        return self._line(like, DEFAULT_LINE if base == line else base, DEFAULT_LINE, until) + own

    def _own(self, like: Run, line: str, without: str) -> list[Build]:
        """The line's own builds, oldest first, each with what was accepted at it."""
        condition, values = Filter(like.name, line=line).condition()
        query = f"""
            SELECT {_COPY} FROM runs
            WHERE {condition} AND {RAN_THROUGH} AND NOT is_dirty
            AND (environment = ? OR environment = ? AND NOT has_details) ORDER BY position
        """
        environments = [like.environment, without_details(like.environment)]
        by_key: dict[str, Build] = {}
        for copy in map(_Copy._make, self.database.execute(query, values + environments)):
            if (key := copy.build or copy.run_id) in by_key:
                by_key[key].copies.append(copy)
            else:
                by_key[key] = Build([copy], copy.position)
        builds = list(by_key.values())
        for accepted in acceptances_of(self.index, like.name):
            is_ours = accepted.line == line and accepted.environment in (None, *environments)
            if is_ours and (build := _named_by(accepted, builds)):
                build.accepted += (accepted.metric,)
        for build in builds if without else ():
            build.copies = [copy for copy in build.copies if copy.run_id != without]
        return [build for build in builds if build.copies]


@contextlib.contextmanager
def replaying(index: Index) -> Iterator[Replay]:
    with index.reading() as database:
        yield (replay := Replay(index, database))
    if replay.made:
        with index.writing() as database:
            put_checkpoints(database, replay.made)


def put_checkpoints(database: sqlite3.Connection, checkpoints: Iterable[Checkpoint]) -> None:
    for each in checkpoints:
        database.execute("INSERT OR REPLACE INTO checkpoints VALUES (?, ?, ?, ?)", each)
        older = """
            DELETE FROM checkpoints WHERE rowid IN (SELECT rowid FROM checkpoints
            WHERE name = ? AND series = ? ORDER BY +rowid DESC LIMIT -1 OFFSET ?)
        """
        database.execute(older, [each.name, each.series, _CHECKPOINTS_A_SERIES])


def _named_by(accepted: Acceptance, builds: list[Build]) -> Build | None:
    if named := next((build for build in builds if accepted.run_id in build.run_ids), None):
        return named
    if not (position := accepted.position):
        return None
    if accepted.environment is None:  # a reset of format 1 or 2 forgets all before it, everywhere
        return next((build for build in builds if build.position >= position), None)
    return next((build for build in reversed(builds) if build.position <= position), None)


def _digest(builds: Sequence[Build]) -> str:
    """A checkpoint's name, which begins with the number of its builds."""
    facts = [f"{c.run_id} {c.passed} {c.checksum} {b.accepted}" for b in builds for c in b.copies]
    text = "\n".join([str(steps.VERSION), *facts]).encode(errors="replace")
    return f"{len(builds)} {hashlib.sha256(text).hexdigest()[:32]}"
