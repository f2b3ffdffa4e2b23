"""Whether the newest runs of a metric stand apart from those before them.

A jump is one run beyond a limit. A stretch is the newest few runs, which are together too unlikely
at the level before them. Evidence is the natural logarithm of the odds on a new level against the
old one. steps.py states the whole rule.
"""

import math
from typing import NamedTuple

from job_wrapper.analysis.levels import (
    FEWEST_RUNS,
    HAIR,
    LONGEST_STRETCH,
    RUNS_TO_IMPROVE,
    Noise,
    Window,
    median,
)

RECENT_RUNS = 5

# The least changes that count, as shares of the level. A metric's threshold replaces them.
SMALLEST_STEP = 0.04
SMALLEST_JUMP = 0.15
SMALLEST_CLEAR_JUMP = 0.10
_SMALLEST_SAMPLED_JUMP = 0.05
_GROSS_STEP = 0.5

SIGMAS_IN_ANY_CASE = 3
SIGMAS_IF_CLEAR = 4
_SIGMAS_IF_UNPRECEDENTED = 1.5
_SIGMAS_BEYOND_DOUBT = 6
_SIGMAS_WORTH_WEIGHING = 2.5
_ROOM_FOR_OUTLIER = 1.1
_EVIDENCE_TO_MOVE_BLAME = 1.5
_EVIDENCE_TO_ACCEPT = 3
_WORSE, _BETTER = 1, -1


class Stretch(NamedTuple):
    """The newest `runs` runs, and the costs before and in them."""

    runs: int
    before: float
    after: float
    evidence: float


class Decided(NamedTuple):
    """What was decided before the newest run."""

    has_steps: bool
    suspect_runs: int
    undecided_runs: int  # A stretch reaches back at most this far, so it reopens nothing.


def jump_limit(
    window: Window, level: float, recent: list[float], noise: Noise, has_steps: bool
) -> float:
    """The cost beyond which a single run is suspect."""
    sigma, error = noise.sigma, window.sampling_error
    if len(window.costs) <= FEWEST_RUNS:
        gross = max(window.share(_GROSS_STEP, level), window.least(0, level))
        return level + max(gross, _SIGMAS_BEYOND_DOUBT * sigma)

    # A large change needs little proof, and is measured from the last few runs because real
    # series wander. If those were lucky, the level itself must still be no jump.
    middle = median(recent)
    margin = window.least(SMALLEST_JUMP, level)
    if SIGMAS_IN_ANY_CASE * sigma > margin:
        nearby = min(sigma, window.successive_sigma() or sigma)
        unprecedented = max((max(recent) - middle) * HAIR, _SIGMAS_IF_UNPRECEDENTED * nearby)
        margin = max(margin, min(unprecedented, SIGMAS_IN_ANY_CASE * nearby))
    limit = max(middle + margin, level + window.least(SMALLEST_CLEAR_JUMP, level))

    # A smaller change must be clear of the noise. Values that repeat exactly may be rounded,
    # and then their next digit would look clear.
    if noise.is_measured or error is not None:
        share = SMALLEST_CLEAR_JUMP if error is None else _SMALLEST_SAMPLED_JUMP
        sigmas = SIGMAS_IF_CLEAR + window.extra_evidence / 2
        margin = max(window.least(share, level), sigmas * sigma)
        limit = min(limit, max(level, middle) + margin)

    # A step may bring more noise with it, which its first runs must not show as further steps.
    if has_steps and len(recent) < RECENT_RUNS:
        limit = max(limit, max(recent) + window.least(SMALLEST_CLEAR_JUMP, level))

    # One more of the usual outliers is no news. If it is a step, the stretch will show it.
    if level + _ROOM_FOR_OUTLIER * noise.residuals[-2] > limit:
        limit = max(limit, level + _ROOM_FOR_OUTLIER * window.usual_outlier())
    return max(limit, level + SIGMAS_IN_ANY_CASE * (error or 0))


def stretches(
    window: Window, level: float, noise: Noise, decided: Decided
) -> tuple[Stretch | None, Stretch | None]:
    """The likeliest stretch of worse runs, and that of better ones."""
    # A long stretch has already pulled the level towards itself, so older runs are asked too.
    start, end = len(window.earlier_levels), len(window.costs) - 1
    older = window.level(max(start + 1 + (end - start) // 4, end - LONGEST_STRETCH))
    gap = max(window.least(SMALLEST_STEP, level), noise.sigma) / 2
    return (
        _likeliest(window, decided, _WORSE, min(level, older) + gap, 2),
        _likeliest(
            window,
            decided,
            _BETTER,
            max(level, older) - gap,
            1 if decided.has_steps else RUNS_TO_IMPROVE,
        ),
    )


def runs_at_unjudged_level(window: Window) -> int:
    """How many of the newest runs stand apart from the level, though none was flagged."""
    costs = window.baseline(len(window.costs))
    if len(costs) < 2:
        return 0
    end = len(window.costs) - 1
    level, newest = window.level(end), costs[-1]
    noise = window.noise(end, level)
    is_rare = noise.surprise(newest - level, noise.sigma) >= _EVIDENCE_TO_ACCEPT
    if abs(newest - level) <= window.least(SMALLEST_STEP, level):
        return 0
    if not is_rare and len(costs) > FEWEST_RUNS:
        return 0
    runs = 1
    while runs < len(costs) - 1 and abs(costs[-runs - 1] - newest) < abs(newest - level) / 2:
        runs += 1
    return runs


def _likeliest(
    window: Window, decided: Decided, side: int, edge: float, fewest_runs: int
) -> Stretch | None:
    """Only stretches that are mostly beyond `edge` are weighed, which spares a calm series."""
    if side * (window.costs[-1] - edge) <= 0:
        return None
    first = max(len(window.earlier_levels) + 1, window.fewest_earlier_runs())
    best, most, lead = None, -math.inf, 0
    for runs in range(1, min(decided.undecided_runs, len(window.costs) - first) + 1):
        is_beyond = side * (window.costs[-runs] - edge) > 0
        lead += 1 if is_beyond else -1
        if lead < 0:
            break
        if is_beyond and runs >= fewest_runs and (stretch := _weigh(window, side, runs)):
            # A near tie does not move the blame from the run that already has it.
            score = stretch.evidence + _EVIDENCE_TO_MOVE_BLAME * (runs == decided.suspect_runs + 1)
            if score > most:
                best, most = stretch, score
    return best


def _weigh(window: Window, side: int, runs: int) -> Stretch | None:
    costs, end = window.costs[-runs:], len(window.costs) - runs
    before = window.level(end)
    after = median(costs) if side == _WORSE or runs > 2 else max(costs)
    size = side * (after - before)
    if size <= window.least(SMALLEST_STEP if end >= FEWEST_RUNS else SMALLEST_JUMP, before):
        return None
    if side * (costs[-1] - before) <= min(size / 2, window.least(SMALLEST_JUMP, before)):
        return None

    noise = window.noise(end, before)
    # The level and the noise are themselves estimates, and worse ones from fewer runs.
    sigma = noise.sigma * math.sqrt(1 + runs / len(window.baseline(end))) * (1 + 2 / end)
    sigma = max(sigma, window.sampling_error or 0)
    if size * math.sqrt(runs) < _SIGMAS_WORTH_WEIGHING * sigma:
        return None
    evidence = 0.0
    for cost in costs:
        # A run counts for the step as far as it went, up to a little past the step's size, so
        # that one outlier proves nothing. It counts against it as far as it fell short.
        distance = side * (cost - before)
        evidence += noise.surprise(side * min(max(distance, 0), 1.5 * size), sigma)
        if distance < size:
            evidence -= noise.surprise(side * (distance - size), sigma)
    return Stretch(runs, before, after, evidence)
