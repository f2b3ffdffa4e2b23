"""A test's metrics over its newest builds, for tables and charts."""

from collections.abc import Collection
from dataclasses import dataclass

from job_wrapper.analysis.regressions import Finding, PastStep, Point, Series, width_of
from job_wrapper.analysis.runs import Numbers, Run
from job_wrapper.history.index import Index
from job_wrapper.history.queries import Filter, line_named, newest_whole_run
from job_wrapper.history.replay import BUILDS_A_MILESTONE, Build, Replay, replaying


@dataclass(frozen=True)
class Trend:
    """The newest builds that ran through, on one branch and in one environment."""

    environment: str
    build_count: int  # with the older ones too
    points: list[Point]  # oldest first
    numbers: list[Numbers]  # of each point
    findings: dict[str, Finding]  # on each metric of the newest build
    open_steps: list[Finding]
    past_steps: list[PastStep]


def trend_of(
    index: Index, name: str, *, environment: str | None, branch: str | None, last: int
) -> Trend | None:
    """Only the newest build is judged, so that the cost hardly grows with `last`."""
    wanted = Filter(name, environment=environment, line=line_named(index, branch))
    with replaying(index) as replay:
        newest, builds = _newest_builds(replay, wanted)
        if not (newest and builds):
            return None
        numbers = [replay.numbers(build) for build in builds[-last:]]
        baseline = replay.baseline(newest, builds)
    return Trend(
        environment=newest.environment,
        build_count=len(builds),
        points=baseline.points[-last:],
        numbers=numbers,
        findings={key: baseline.finding(key, number) for key, number in numbers[-1].items()},
        open_steps=baseline.open_steps(),
        past_steps=baseline.past_steps(),
    )


def metric_series(
    index: Index,
    name: str,
    metric: str | None = None,
    *,
    environment: str | None = None,
    branch: str | None = None,
    last: int = 100,
    among: Collection[str] | None = None,
) -> list[Series]:
    """The newest builds that ran through, in one environment: by default that of the newest."""
    wanted = Filter(name, environment=environment, line=line_named(index, branch))
    with replaying(index) as replay:
        newest, builds = _newest_builds(replay, wanted)
        if not (newest and builds):
            return []
        # From the last milestone on, only the metrics that were asked for need to be followed.
        start = max(0, len(builds) - last)
        resumed = start - (start - 1) % BUILDS_A_MILESTONE if start else 0
        baseline = replay.baseline(newest, builds[:resumed])
        rest = [(build.point(), replay.numbers(build)) for build in builds[resumed:]]
    better = {k: n.better for _, numbers in rest[start - resumed :] for k, n in numbers.items()}
    chosen = (key for key in better if metric in (None, key) and (among is None or key in among))
    # Those that can regress come first.
    in_order = sorted(chosen, key=lambda key: (not better[key], key))
    series = {key: Series(key, better[key], newest.environment, []) for key in in_order}
    for at, (point, numbers) in enumerate(rest, resumed):
        some = {key: numbers[key] for key in series if key in numbers}
        baseline.add(point, some, width_of(numbers))
        for key in some if at >= start else ():
            series[key].points.append(baseline.finding(key, some[key]))
    return list(series.values())


def make_milestones(index: Index, name: str) -> None:
    """A store hands over only its newest checkpoint, and a first chart would replay the rest."""
    metric_series(index, name, last=1, among=())


def _newest_builds(replay: Replay, wanted: Filter) -> tuple[Run | None, list[Build]]:
    newest = newest_whole_run(replay.database, wanted)
    return newest, replay.builds_through(newest) if newest else []
