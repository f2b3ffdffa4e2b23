"""What differs between two runs."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from job_wrapper.analysis.regressions import times_worse
from job_wrapper.analysis.runs import Number, Numbers, Run, numbers_of
from job_wrapper.record.case import Case
from job_wrapper.record.context import Context
from job_wrapper.record.metric_units import Direction, unit_in_name
from job_wrapper.record.run import DURATION, RunRecord
from job_wrapper.units import finite


@dataclass(frozen=True)
class Difference:
    name: str
    before: float | None
    after: float | None
    unit: str | None
    better: Direction | None
    ratio: float | None  # after / before
    times_worse: float | None  # above 1 is worse, whichever the direction
    is_worse: bool
    is_late: bool = False  # its case ended after the second run's summary


@dataclass(frozen=True)
class CaseGap:
    """A case that the second run did not finish in time, or that only one run has."""

    name: str
    state: str  # interrupted, failed, skipped, late, unreached, removed or new
    elapsed_seconds: float | None  # of an interrupted one, a lower bound
    seconds_before: float | None


@dataclass(frozen=True)
class Change:
    what: str
    before: str | None
    after: str | None


@dataclass(frozen=True)
class Comparison:
    before: Run
    after: Run
    metrics: list[Difference]  # of results and cases, worst first
    cases: list[CaseGap]
    resources: list[Difference]
    changes: list[Change]  # in commit, image, machine and definition
    unrecorded: list[str]  # those of the four that a record does not give, so that nobody knows


def compare(old: RunRecord, new: RunRecord) -> Comparison:
    late = tuple(f"{case.name}." for case in new.cases if case.late)
    return Comparison(
        before=Run.of(old),
        after=Run.of(new),
        metrics=differences_between(_metrics(old), _metrics(new), late=late),
        cases=list(_case_gaps(old, new)),
        resources=list(_differences(_resources(old), _resources(new), ())),
        changes=list(_changes(old.context, new.context)),
        unrecorded=_unrecorded(old.context, new.context),
    )


def differences_between(
    old: Numbers, new: Numbers, *, late: tuple[str, ...] = ()
) -> list[Difference]:
    """One for every metric that either side has, worst first. `late` are prefixes of names."""
    return sorted(_differences(old, new, late), key=_worst_first)


def _metrics(record: RunRecord) -> Numbers:
    return {name: number for name, number in numbers_of(record).items() if name != DURATION}


def _resources(record: RunRecord) -> Numbers:
    seconds = finite(record.summary.workload_time_taken)
    numbers = {key: finite(value) for key, value in record.summary.resources.items()}
    duration = {} if seconds is None else {DURATION: Number(seconds, "lower", "s")}
    return duration | {
        key: Number(value, "lower", unit.base if (unit := unit_in_name(key)) else None)
        for key, value in numbers.items()
        if value is not None
    }


def _differences(old: Numbers, new: Numbers, late: tuple[str, ...]) -> Iterator[Difference]:
    for name, metric in {**old, **new}.items():
        before, after = (side[name].value if name in side else None for side in (old, new))
        better = metric.better
        if before is None or after is None:
            yield Difference(name, before, after, metric.unit, better, None, None, is_worse=False)
            continue
        ratio = finite(after / before) if before > 0 and after >= 0 else None
        is_worse = {"lower": after > before, "higher": after < before, None: False}[better]
        worse, is_late = times_worse(before, after, better), name.startswith(late)
        yield Difference(name, before, after, metric.unit, better, ratio, worse, is_worse, is_late)


def _worst_first(each: Difference) -> tuple[int, float, str]:
    if each.before is None or each.after is None:
        return 2, 0, each.name
    if not each.better:
        return 1, -abs(math.log(each.ratio)) if each.ratio else 0, each.name
    # From no errors to some has no ratio, and is worse than any.
    without_ratio = math.inf if each.is_worse else float(each.before == each.after)
    return 0, -(each.times_worse or without_ratio), each.name


def _case_gaps(old: RunRecord, new: RunRecord) -> Iterator[CaseGap]:
    befores, afters = ({case.name: case for case in side.cases} for side in (old, new))
    reused = [stage.name for stage in new.stages if stage.reused_from]
    for name in befores | afters:
        before, after = befores.get(name), afters.get(name)
        if after is None and any(f"{name}.".startswith(f"{stage}.") for stage in reused):
            continue
        if after is None:
            state = "removed" if new.verdict.ran_through else "unreached"
        elif after.is_cut_short:
            state = "interrupted"
        elif not after.is_finished:
            if before and before.state == after.state == "skipped":
                continue
            state = after.state
        elif after.late:
            state = "late"
        elif before is None:
            state = "new"
        else:
            continue
        yield CaseGap(name, state, _seconds(after), _seconds(before))


def _seconds(case: Case | None) -> float | None:
    return (finite(case.metrics.get("time")) or case.elapsed_seconds) if case else None


def _facts(context: Context) -> dict[str, object]:
    return {
        "commit": context.git_commit,
        "branch": context.branch,
        "back end": context.backend and context.backend.name,
        "machine: CPU": context.cpu.model,
        "machine: CPUs": context.cpu.count,
        "machine: usable CPUs": context.cpu.usable,
        "machine: GPU": context.gpu and f"{context.gpu.count} x {context.gpu.model}",
        "machine: GPU driver": context.gpu and context.gpu.driver,
        "machine: memory": context.memory.total_bytes,
        "machine: platform": context.platform,
        "machine: host": context.host,
        "Python": context.python,
        "command": context.command,
        "smoke": context.test and context.test.is_smoke,
    }


def _changes(old: Context, new: Context) -> Iterator[Change]:
    for (what, before), after in zip(_facts(old).items(), _facts(new).values(), strict=True):
        # What one record does not say has not been seen to change.
        if before is not None and after is not None and before != after:
            yield Change(what, _shown(before), _shown(after))
    if old.test and new.test and old.test.definition and new.test.definition:
        befores, afters = (dict(_leaves(test.definition, "")) for test in (old.test, new.test))
        for key in befores | afters:
            if befores.get(key) != afters.get(key):
                what = f"{'image' if 'image' in key else 'definition'}: {key}"
                yield Change(what, befores.get(key), afters.get(key))


def _unrecorded(*contexts: Context) -> list[str]:
    definitions = [each.test and each.test.definition for each in contexts]
    is_known = {
        "commit": all(each.git_commit for each in contexts),
        "machine": all(each.cpu.model or each.cpu.count for each in contexts),
        "image": all(definitions),
        "definition": all(definitions),
    }
    return [what for what, known in is_known.items() if not known]


def _leaves(value: Any, path: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(item, f"{path}.{key}" if path else key)
    else:
        yield path, _shown(value)


def _shown(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)
