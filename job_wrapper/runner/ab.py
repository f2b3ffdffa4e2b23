"""Comparing two commits in pairs of runs, until the answer is known or the budget is spent."""

import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import get_args

from job_wrapper.analysis.paired import DEFAULT_THRESHOLD, Comparison, fewest_pairs
from job_wrapper.analysis.paired_metrics import Choice, choose_metrics
from job_wrapper.errors import Refusal
from job_wrapper.record.paired import PairedResult, PairedVerdict, Ratio
from job_wrapper.record.run import DURATION, RunRecord
from job_wrapper.record.verdict import Code, Verdict
from job_wrapper.runner.checkouts import Cancelled, Checkout, Checkouts, discard
from job_wrapper.runner.paired_record import save_paired
from job_wrapper.runner.pairs import CPU_TIME, Pairs, SideFailed, numbers_of
from job_wrapper.runner.profiling import Profiled, Profiler
from job_wrapper.runner.session import run_all
from job_wrapper.units import first_few, format_duration


@dataclass(frozen=True)
class Question:
    base: str
    head: str | None = None  # None for the working tree
    budget: float = 600.0  # for the pairs, which come after `prepare` and the warm-up
    threshold: float | None = None
    metrics: Sequence[str] = ()  # names or globs; all if there are none
    together: bool = False
    profile: bool = False


class Progress:
    """A listener that hears of a comparison between its runs. This base class ignores it."""

    def note(self, text: str) -> None:
        """`text` is a sentence of ours."""

    def paired(self, comparison: Comparison, seconds: float) -> None:
        """One more pair has run, and all have taken `seconds`."""


class AB:
    def __init__(self, checkouts: Checkouts, question: Question, progress: Progress) -> None:
        """Raises Refusal, before anything starts."""
        if name := checkouts.remote_backend:
            raise Refusal(
                f"both sides must run on one machine, and this test runs on {name}: "
                "run `job-wrapper ab --backend local` itself there",
                Code.COMMAND_LINE,
            )
        if question.together and not hasattr(os, "sched_setaffinity"):
            raise Refusal("--together needs Linux, to put both sides on the same cores", Code.SETUP)
        self._checkouts, self._question, self._progress = checkouts, question, progress
        resolve = checkouts.repository.resolve
        self._commits = resolve(question.base), question.head and resolve(question.head)
        self._profiler = Profiler(checkouts) if question.profile else None
        self._comparison, self._choice = Comparison([], None), Choice()
        self._seconds_a_pair = 0.0
        self._profiled = Profiled()
        self._failure: Verdict | None = None
        self.failed_run: RunRecord | None = None

    def run(self, report: Callable[[RunRecord], None]) -> int:
        """Give `report` the result's record, also after a cancel. Return the exit code."""
        began, session, codes = time.time(), self._checkouts.session, []

        def conclude() -> None:
            result = self._result()
            verdict = self._verdict(result)
            codes.append(verdict.exit_code)
            report(save_paired(self._checkouts, result, verdict, self._profiled, began))

        run_all([self._work], session, conclude)
        return 128 + session.cancel_signal if session.cancel_signal else codes[0]

    def _work(self) -> None:
        try:
            pairs = Pairs(*map(self._check_out, ("BASE", "HEAD"), self._commits))
            self._warm_up(pairs)
            self._measure(pairs)
            self._failure = pairs.verdict_on_limits()
            if self._profiler:
                self._progress.note("Profiling both sides under py-spy.")
                self._profiled = self._profiler.compare(*pairs.sides)
        except SideFailed as failure:
            self.failed_run = failure.record
            self._failure = Verdict.of(failure.record.verdict.exit_code, str(failure))
        except Cancelled:
            pass  # What is known so far is still reported.

    def _check_out(self, role: str, commit: str | None) -> Checkout:
        (side := self._checkouts.add(role)).switch_to(commit)
        return side

    def _warm_up(self, pairs: Pairs) -> None:
        together, runs = self._question.together, []
        for side in pairs.sides:
            self._progress.note(f"Preparing {side.title}, and running it once to warm up.")
            # The CPU time of a run with `prepare` says nothing of the cores that its workload uses.
            for _ in range(2 if together and side.test.run.prepare else 1):
                record = pairs.warm_up(side)
                numbers = numbers_of(record, together)
                discard(record)
            runs.append(numbers)
        seconds = [each[DURATION].value if DURATION in each else 0 for each in runs]
        self._seconds_a_pair = sum(seconds)
        base, head = runs
        self._choice = choice = choose_metrics(base, head, self._question.metrics, together)
        if together:
            cpu_seconds = max(each[CPU_TIME].value if CPU_TIME in each else 0 for each in runs)
            busy = cpu_seconds / max(*seconds, 1e-3)
            pairs.shared_cores = set(sorted(os.sched_getaffinity(0))[-max(1, round(busy)) :])
            if busy < 0.5:
                waited = f"Its first runs spent {1 - busy:.0%} of their time waiting"
                self._progress.note(f"{waited}, which CPU time does not show and a clock does.")
                choice.not_awaited.discard(DURATION)
                choice.understated.discard(DURATION)
        self._comparison = Comparison(choice.compared, self._question.threshold, choice.not_awaited)

    def _measure(self, pairs: Pairs) -> None:
        comparison, question, began = self._comparison, self._question, time.monotonic()
        if comparison.awaited and (least := self._least_seconds()) > question.budget:
            self._progress.note(f"An answer takes a --budget of {format_duration(least)} or more.")
        while not comparison.is_settled():
            if time.monotonic() - began + self._seconds_a_pair > question.budget:
                return
            comparison.add(*pairs.next())
            self._seconds_a_pair = (seconds := time.monotonic() - began) / comparison.pairs
            self._progress.paired(comparison, seconds)

    def _least_seconds(self) -> float:
        return fewest_pairs(len(self._comparison.metrics)) * self._seconds_a_pair

    def _result(self) -> PairedResult:
        question, comparison = self._question, self._comparison
        return PairedResult(
            *self._commits,
            pairs=comparison.pairs,
            together=question.together,
            threshold=DEFAULT_THRESHOLD if question.threshold is None else question.threshold,
            ratios=[*self._ratios(), *self._choice.not_compared],
            failure=self._failure.reason if self._failure else None,
        )

    def _ratios(self) -> Iterator[Ratio]:
        for each in self._comparison.ratios(self._seconds_a_pair):
            if each.metric not in self._choice.understated:
                yield each
            elif each.verdict == "worse":
                yield replace(each, note="With --together a clock may show only half of a change.")
            elif each.metric != DURATION:
                note = "--together judges only CPU time and sizes."
                yield Ratio(each.metric, "unsure", each.pairs, note=note)

    def _verdict(self, result: PairedResult) -> Verdict:
        found = _describe(result.ratios, result.pairs)
        if number := self._checkouts.session.cancel_signal:
            return Verdict.of(128 + number, f"It was cancelled. {found}")
        if self.failed_run and self._failure:
            return self._failure
        if any(each.verdict == "worse" for each in result.ratios):
            return Verdict.of(Code.LIMIT_BROKEN, found)
        if self._failure and not self._failure.passed:
            return self._failure
        if doubts := " ".join(self._doubts()):
            return Verdict.of(Code.RESULTS_UNOBTAINABLE, f"Not proved. {doubts} {found}")
        return Verdict.of(Code.PASSED, found)

    def _doubts(self) -> Iterator[str]:
        """Say why HEAD may be worse, though no metric was shown to be."""
        comparison = self._comparison
        if lost := [*self._choice.lost, *comparison.lost()]:
            yield f"HEAD does not report {first_few(lost)} as BASE does."
        if not (unproved := [name for name in comparison.unproved() if name not in lost]):
            return
        if comparison.pairs < fewest_pairs(len(comparison.metrics)):
            least = format_duration(self._least_seconds())
            yield f"Too few pairs ran to show anything: give a --budget above {least}."
        else:
            yield f"{first_few(unproved)} may be worse: give more --budget or a wider --threshold."


def _describe(ratios: Sequence[Ratio], pairs: int) -> str:
    """Return the answer in a sentence. `ratios` has the worst first."""
    counts = Counter(each.verdict for each in ratios)
    tally = ", ".join(f"{counts[each]} {each}" for each in get_args(PairedVerdict) if counts[each])
    after = f"After {pairs} pair(s): {tally or 'nothing is known'}."
    if not counts["worse"]:
        return after
    worst = ratios[0]
    return f"{worst.metric} is worse{f', at {worst.ratio:.3f}x' if worst.ratio else ''}. {after}"
