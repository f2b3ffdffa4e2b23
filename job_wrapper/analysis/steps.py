"""The regression rule: opening, confirming and closing the steps of one metric, run by run.

A step shows as a jump or a stretch, which changepoints.py weighs, or as creep: a level that has
moved too slowly for either. Every comparable run that got to its end counts, even if it broke a
limit.

The noise, sigma, comes from how far the worse half of the last 45 runs lay from their levels, since
lucky runs say nothing about how slow a run can be by chance. Outliers are clipped, and sigma is at
least 0.8%. The rule works on ratios, unless the series has zeros or negative values.

- A jump is suspect at 10% and 4 sigma worse than the level. It is also suspect at 15% worse than
  the median of the last five runs, if that is 3 sigma, or 1.5 sigma and worse than each of them.
  After three such outliers a fourth is no news. A jump that lasts five runs is confirmed.
- Each run of a stretch adds evidence by how rare it is in this series. A test with many metrics has
  many chances of a false alarm, so each of them needs more evidence.
- Creep is 10% and 2 sigma. Its first bad run is approximate.
- With five or more samples, a jump counts from 5%, but never under three standard errors.
- It takes five earlier runs to call one ok. From three, or straight after an acceptance, a step of
  50% and 6 sigma is flagged all the same.
- A partial recovery leaves the step open. A run back at the old level passes at once, or after a
  few if the step was small or the series often has lucky runs.
"""

import copy
import math
from collections.abc import Mapping
from dataclasses import fields
from typing import Any, Literal, NamedTuple

from job_wrapper.analysis.changepoints import (
    RECENT_RUNS,
    SIGMAS_IF_CLEAR,
    SIGMAS_IN_ANY_CASE,
    SMALLEST_CLEAR_JUMP,
    SMALLEST_JUMP,
    SMALLEST_STEP,
    Decided,
    Stretch,
    jump_limit,
    runs_at_unjudged_level,
    stretches,
)
from job_wrapper.analysis.levels import (
    FEWEST_RUNS,
    LONGEST_STRETCH,
    RUNS_TO_IMPROVE,
    Noise,
    Window,
    median,
    upper_quartile,
)
from job_wrapper.record.metric_units import Direction

MetricVerdict = Literal["too_few_runs", "ok", "suspect", "regressed", "improved"]

# Stored states of another version are not used. Raise this with any change to the rule or to what a
# state holds, or a resumed series would differ from a replayed one.
VERSION = 2

_RUNS_OF_OLD_STRETCH = 12
_RUNS_TO_CONFIRM_JUMP = 5
_RUNS_TO_CONFIRM_SMALL_STEP = 4
_RUNS_TO_MEND = 3
_MOST_OPEN_STEPS = 5
_SMALLEST_CREEP = 0.10
_SMALLEST_REMAINDER = 0.05
_SIGMAS_OF_CREEP = 2
_EVIDENCE_TO_SUSPECT = 5
_EVIDENCE_TO_PASS_AGAIN = 8
_EVIDENCE_TO_CONFIRM = 14
_EVIDENCE_TO_CONFIRM_OLD_STRETCH = 8


class Step(NamedTuple):
    """A change for the worse. Runs have the names that `Tracker.add` was given."""

    before: float
    after: float
    limit: float  # The step is over when the metric is back within this.
    first_run: str
    previous_run: str
    confirmed: bool


class Judgement(NamedTuple):
    """What one run shows. With several open steps, all but `now` describe the oldest."""

    verdict: MetricVerdict
    before: float | None = None
    now: float | None = None
    limit: float | None = None
    first_run: str | None = None
    previous_run: str | None = None
    steps: tuple[Step, ...] = ()  # Those that are open, oldest first.


class _Jump(NamedTuple):
    runs: int
    before: float
    limit: float


class _Anchor(NamedTuple):
    """The level that creep is measured from, and where the series last stood at it."""

    level: float
    first_run: str
    previous_run: str


class Tracker:
    """Follows one metric through its runs, oldest first."""

    def __init__(self) -> None:
        self._window = Window()
        self._steps: list[Step] = []
        self._jumps: list[_Jump] = []
        self._anchor: _Anchor | None = None
        self._suspect_runs = self._undecided_runs = 0

    @property
    def confirmed_steps(self) -> tuple[Step, ...]:
        """The confirmed steps that are open, oldest first. A good run may pass despite one."""
        return tuple(self._steps)

    def state(self) -> dict[str, Any]:
        """Plain JSON, from which `resume` goes on as if it had seen every run."""
        return {
            "window": {f.name: copy.copy(getattr(self._window, f.name)) for f in fields(Window)},
            "steps": [list(step) for step in self._steps],
            "jumps": [list(jump) for jump in self._jumps],
            "anchor": list(self._anchor) if self._anchor else None,
            "suspect_runs": self._suspect_runs,
            "undecided_runs": self._undecided_runs,
        }

    @classmethod
    def resume(cls, state: Mapping[str, Any]) -> "Tracker":
        tracker = cls()
        tracker._window = Window(**{key: copy.copy(each) for key, each in state["window"].items()})
        tracker._steps = [Step(*step) for step in state["steps"]]
        tracker._jumps = [_Jump(*jump) for jump in state["jumps"]]
        tracker._anchor = _Anchor(*state["anchor"]) if state["anchor"] else None
        tracker._suspect_runs = state["suspect_runs"]
        tracker._undecided_runs = state["undecided_runs"]
        return tracker

    def add(
        self,
        run: str,
        value: float,
        better: Direction,
        *,
        error: float | None = None,
        threshold: float | None = None,
        metrics: int = 1,
    ) -> Judgement:
        """Judge the next run.

        `error` is the standard error of the value. `threshold` is the least change that counts, 0.1
        for 10%. `metrics` is how many of the test are judged, each a chance of a false alarm.
        """
        if not math.isfinite(value):
            raise ValueError(f"Run {run} has the value {value}, which is no measurement.")
        if threshold is not None and not 0 <= threshold < math.inf:
            raise ValueError(f"A threshold must be zero or more, not {threshold}.")
        window = self._window
        if better != window.better:
            self._steps, self._jumps, self._anchor = [], [], None
        window.better, window.threshold = better, threshold
        window.append(run, float(value), self._remembered())
        window.note_doubts(error, metrics)
        self._undecided_runs = min(self._undecided_runs + 1, LONGEST_STRETCH)
        if len(window.values) <= window.fewest_earlier_runs():
            return Judgement("too_few_runs", now=window.values[-1])
        return self._judge()

    def accept(self) -> None:
        """Close every open step, and make the level of the newest run the baseline."""
        if not self._window.values:
            return
        self._window.update_costs(self._remembered())
        if runs := self._suspect_runs or runs_at_unjudged_level(self._window):
            self._start_level(runs)
        self._steps, self._jumps, self._anchor = [], [], None
        self._suspect_runs = self._undecided_runs = 0
        self._window.was_accepted = True

    def _remembered(self) -> list[float]:
        values = [value for step in self._steps for value in step[:3]]
        return [*values, self._anchor.level] if self._anchor else values

    def _judge(self) -> Judgement:
        window = self._window
        value, end = window.values[-1], len(window.values) - 1
        if self._jumps:
            lasting = (jump for jump in self._jumps if window.is_beyond(jump.limit))
            self._jumps = [jump._replace(runs=jump.runs + 1) for jump in lasting]
        level = window.level(end)
        noise = window.noise(end, level)
        if self._steps and window.threshold:
            self._drop_steps_under_threshold(level)

        decided = Decided(bool(self._steps), self._suspect_runs, self._undecided_runs)
        worse, better = stretches(window, level, noise, decided)
        if self._confirm(worse, noise) or self._confirm_creep(level, noise):
            worse = better = None
            level = window.level(end)
            noise = window.noise(end, level)
        if worse and worse.evidence < _EVIDENCE_TO_SUSPECT + window.extra_evidence:
            worse = None
        suspects, limit = self._suspects(worse, level, noise)

        if suspects:
            return _flagged([*self._steps, *suspects], suspects[-1].after)
        if better and better.evidence >= _EVIDENCE_TO_PASS_AGAIN:
            if judgement := self._judge_better_runs(better, noise):
                return judgement
        elif self._steps:
            self._close_steps_that_faded(level)
            if self._steps:
                return _flagged(self._steps, window.value(window.level(end + 1)))
        verdict: MetricVerdict = "ok" if end >= FEWEST_RUNS else "too_few_runs"
        return Judgement(verdict, window.value(level), value, limit)

    def _confirm(self, worse: Stretch | None, noise: Noise) -> bool:
        """Open a step if the evidence is enough, or if a jump has lasted."""
        window = self._window
        if not (worse or self._jumps):
            return False
        lasting = min(_RUNS_TO_CONFIRM_JUMP + window.extra_evidence / 2, LONGEST_STRETCH)
        if worse and self._is_certain(worse):
            runs, before, after = worse.runs, window.value(worse.before), worse.after
        elif self._jumps and self._jumps[0].runs >= lasting:
            runs, before, _ = self._jumps[0]
            after = median(window.costs[-runs:])
        else:
            return False
        self._open(self._step(runs, before, after, noise), runs)
        return True

    def _is_certain(self, worse: Stretch) -> bool:
        is_large = worse.after - worse.before > self._window.least(SMALLEST_JUMP, worse.before)
        has_lasted = is_large or worse.runs >= _RUNS_TO_CONFIRM_SMALL_STEP
        # A stretch that grows too long to be weighed would join the baseline, accepted by time.
        is_old = worse.runs >= _RUNS_OF_OLD_STRETCH
        needed = _EVIDENCE_TO_CONFIRM_OLD_STRETCH if is_old else _EVIDENCE_TO_CONFIRM
        return has_lasted and worse.evidence >= needed + self._window.extra_evidence

    def _confirm_creep(self, level: float, noise: Noise) -> bool:
        """The level follows the newest runs, so alone it would accept a slow enough decline."""
        window = self._window
        baseline = window.baseline(len(window.costs) - 1)
        if len(baseline) < LONGEST_STRETCH:
            return False
        anchor = window.cost(self._anchor.level) if self._anchor else level
        runs = LONGEST_STRETCH
        least = max(window.least(_SMALLEST_CREEP, anchor), _SIGMAS_OF_CREEP * noise.sigma)
        if self._anchor and level - anchor > least:
            after = median(window.costs[-runs:])
            # A median also moves when a pool of machines changes its mix. Then many runs stay put.
            if after - anchor > least and sorted(baseline)[len(baseline) // 4] - anchor > least / 2:
                before, first_run, previous_run = self._anchor
                step = self._step(runs, before, after, noise)
                self._open(step._replace(first_run=first_run, previous_run=previous_run), runs)
                return True
        elif level - anchor <= max(window.least(SMALLEST_STEP, anchor), noise.sigma) / 2:
            # The anchor follows a slow improvement, but not a spell of lucky runs.
            moves = level < anchor and upper_quartile(baseline) < anchor - noise.sigma
            held = self._anchor.level if self._anchor and not moves else window.value(level)
            self._anchor = _Anchor(held, window.runs[-runs], window.runs[-runs - 1])
        return False

    def _suspects(
        self, worse: Stretch | None, level: float, noise: Noise
    ) -> tuple[list[Step], float]:
        """The steps that are not yet confirmed, and the limit that the newest run was held to."""
        window = self._window
        steps, runs = [], 0
        for runs, before, limit in self._jumps:
            step = self._step(runs, before, median(window.costs[-runs:]), noise)
            steps.append(step._replace(limit=limit, confirmed=False))
        if worse and not steps:
            runs = worse.runs
            step = self._step(runs, window.value(worse.before), worse.after, noise)
            steps.append(step._replace(confirmed=False))

        # A jump on top of a suspect step is measured from that step, and has its own first run.
        recent = window.costs[-runs:-1] if runs else window.baseline(len(window.costs) - 1)
        if runs:
            level = median(recent)
        limit = window.limit(
            jump_limit(window, level, recent[-RECENT_RUNS:], noise, bool(self._steps))
        )
        if window.is_beyond(limit):
            runs, before, value = 1, window.value(level), window.values[-1]
            self._jumps.append(_Jump(runs, before, limit))
            steps.append(Step(before, value, limit, window.runs[-1], window.runs[-2], False))
        self._suspect_runs = runs
        return steps, limit

    def _judge_better_runs(self, better: Stretch, noise: Noise) -> Judgement | None:
        """Better runs pass at once, but close a step or become the level only when they last."""
        window = self._window
        runs, now = better.runs, better.after
        spread = max(window.least(SMALLEST_CLEAR_JUMP, now), SIGMAS_IF_CLEAR * noise.sigma)
        if self._steps and window.costs[-1] - now > spread:
            return _flagged(self._steps, window.values[-1])
        doubt = SIGMAS_IN_ANY_CASE * noise.sigma / math.sqrt(runs)
        still_open = self._open_at(now, doubt)
        mended = self._steps[len(still_open) :]
        old = window.cost(mended[0].before) if mended else better.before
        is_back = bool(mended) and old - now <= max(doubt, window.least(SMALLEST_STEP, old))

        needed = _RUNS_TO_MEND if is_back else RUNS_TO_IMPROVE
        lasts = runs >= needed and max(window.costs[-needed:]) < (better.before + now) / 2
        if lasted := lasts and better.evidence >= _EVIDENCE_TO_CONFIRM:
            self._steps = still_open
            self._start_level(runs)
        place = window.runs[-runs], window.runs[-runs - 1]
        if lasted and is_back:
            # Without this, each regression that is nearly mended would move the level for good.
            self._anchor = _Anchor(mended[0].before, *place)

        if still_open:
            return _flagged(still_open, window.value(now))
        if not (lasted or mended):
            return None
        before = mended[0].before if mended else window.value(old)
        limit = mended[0].limit if mended else None
        if lasted and not is_back:
            return Judgement("improved", before, window.value(now), limit, *place)
        return Judgement("ok", before, window.values[-1], limit)

    def _step(self, runs: int, before: float, after: float, noise: Noise) -> Step:
        window = self._window
        level = window.cost(before)
        # The limit is below the least step, so that a step of about that size does not flicker.
        remainder = max(noise.sigma / 2, window.least(_SMALLEST_REMAINDER, level))
        least = 0.75 * window.least(SMALLEST_STEP, level)
        limit = window.limit(level + max(least, min(remainder, (after - level) / 3)))
        return Step(
            before, window.value(after), limit, window.runs[-runs], window.runs[-runs - 1], True
        )

    def _open(self, step: Step, runs: int) -> None:
        steps = self._steps
        steps.append(step)
        if len(steps) > _MOST_OPEN_STEPS:
            # A long drift is many steps. The smallest joins the one before it.
            sizes = [
                self._window.cost(each.after) - self._window.cost(each.before) for each in steps
            ]
            at = min(range(1, len(steps)), key=sizes.__getitem__)
            steps[at - 1 : at + 1] = [steps[at - 1]._replace(after=steps[at].after)]
        self._start_level(runs)

    def _start_level(self, runs: int) -> None:
        self._window.start_level(runs)
        self._jumps, self._anchor = [], None
        # The newest run may also be the first of a further step.
        self._undecided_runs = 1

    def _open_at(self, level: float, doubt: float) -> list[Step]:
        """The steps that are not mended at this level, which is known to within `doubt`."""
        for count in range(len(self._steps), 0, -1):
            before, after, limit = map(self._window.cost, self._steps[count - 1][:3])
            if level > max(limit, before + min(doubt, (after - before) / 3)):
                return self._steps[:count]
        return []

    def _close_steps_that_faded(self, level: float) -> None:
        """Close the steps that were mended too slowly to show as a stretch."""
        window = self._window
        baseline = window.baseline(len(window.costs))
        while self._steps and len(baseline) > LONGEST_STRETCH:
            before, after, limit = map(window.cost, self._steps[-1][:3])
            # Many lucky runs can move a median, but the slower runs show that nothing was mended.
            if level > limit or upper_quartile(baseline) > max(limit, (before + after) / 2):
                return
            self._steps.pop()

    def _drop_steps_under_threshold(self, level: float) -> None:
        """The threshold may have been raised since a step was opened."""
        window = self._window
        before = window.cost(self._steps[0].before)
        if max(level, window.cost(self._steps[-1].after)) - before < window.least(0, before):
            self._steps = []


def _flagged(steps: list[Step], now: float) -> Judgement:
    before, _, limit, first_run, previous_run, confirmed = steps[0]
    verdict: MetricVerdict = "regressed" if confirmed else "suspect"
    return Judgement(verdict, before, now, limit, first_run, previous_run, tuple(steps))
