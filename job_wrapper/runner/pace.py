"""Saying, while an attempt runs, that a case is slow or that the run will miss its limit."""

import contextlib
from collections.abc import Callable, Iterator

from job_wrapper.analysis.pace import Usual, UsualTime
from job_wrapper.record.progress import Progress, take_progress
from job_wrapper.runner.usual_times import UsualTimesLookup
from job_wrapper.units import format_duration

_MOST_SLOW_CASES = 20


class PaceWatch:
    """Passes a job's log on to `write`, less its wrapper's reports. Use it in a `with` block.

    It has no clock and searches for no cases: the wrapper does both, where the workload runs.
    """

    def __init__(
        self,
        run_id: str,
        limit: float | None,
        upload: str | None,
        write: Callable[[bytes], None],
        note: Callable[[str], None],
    ) -> None:
        self._run_id, self._limit, self._upload = run_id, limit, upload
        self._write, self._note = write, note
        self._lookup: UsualTimesLookup | None = None
        self._now = Progress(0)
        self._slow_cases: set[str] = set()
        self._has_named_the_workload = self._has_named_the_limit = False

    def __enter__(self) -> "PaceWatch":
        return self

    def __exit__(self, *_: object) -> None:
        if self._lookup:
            self._lookup.stop()

    def feed(self, data: bytes) -> None:
        printed, reports = take_progress(data, self._run_id)
        if printed:
            self._write(printed)
        for report in reports:
            self._take_in(report)
        if reports and self._lookup and (usual := self._lookup.usual):
            for warning in (*self._slowness(usual), *self._time_limit(usual)):
                self._note(f"Warning: {warning}")

    def _take_in(self, report: Progress) -> None:
        if report.hardware is not None:
            self._now = Progress(0)  # A platform may start a job over.
            with contextlib.suppress(OSError):
                self._lookup = self._lookup or UsualTimesLookup(
                    self._run_id, self._upload, report.hardware
                )
        self._now.seconds, self._now.running = report.seconds, report.running
        self._now.finished += report.finished

    def _slowness(self, usual: Usual) -> Iterator[str]:
        now, named = self._now, self._slow_cases
        for verb, cases in (("took", now.finished), ("is still running after", now.running)):
            for name, seconds in cases:
                is_news = name not in named and len(named) < _MOST_SLOW_CASES
                if is_news and usual.is_slow(name, seconds):
                    named.add(name)
                    yield f"case {name} {verb} {_against(seconds, usual.cases[name])}."
        # This is for a test that prints no cases, or that is slow outside them.
        if not (named or self._has_named_the_workload) and now.seconds > usual.workload.too_long:
            self._has_named_the_workload = True
            yield f"the workload has run for {_against(now.seconds, usual.workload)}."

    def _time_limit(self, usual: Usual) -> Iterator[str]:
        if self._has_named_the_limit or not self._limit or self._now.seconds >= self._limit:
            return
        if (expected := usual.expected_seconds(self._now) or 0) > self._limit:
            self._has_named_the_limit = True
            yield (
                f"at this pace the workload will take about {format_duration(round(expected))} "
                f"and miss its limit of {format_duration(self._limit)}; "
                f"it usually takes {format_duration(usual.workload.median)}."
            )


def _against(seconds: float, usual: UsualTime) -> str:
    return f"{format_duration(seconds)}; it usually takes {format_duration(usual.median)}"
