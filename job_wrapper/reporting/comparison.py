"""A comparison in words."""

from job_wrapper.analysis.comparison import CaseGap, Change, Comparison, Difference
from job_wrapper.record.metric_units import format_value
from job_wrapper.record.text import printable
from job_wrapper.units import format_duration

_WORTH_SAYING = 1.1
_MOST_OF_A_KIND = 5
# A short run's use of the machine varies by more than these, whatever the ratio.
_LEAST_SECONDS, _LEAST_BYTES = 1, 32 << 20


def amounts(each: Difference) -> list[str]:
    return ["" if v is None else format_value(v, each.unit) for v in (each.before, each.after)]


def change_in(each: Difference) -> str:
    if each.before is None or each.after is None:
        said = "new" if each.before is None else "missing"
    elif each.before == each.after:
        said = "the same"
    elif each.times_worse:
        factor = each.times_worse if each.is_worse else 1 / each.times_worse
        said = f"{factor:.2f}x {'worse' if each.is_worse else 'better'}"
    elif each.better:
        said = "worse" if each.is_worse else "better"
    else:
        said = f"{each.ratio:.2f}x" if each.ratio else "changed"
    return f"{said} (late)" if each.is_late else said


def gap_in(case: CaseGap) -> str:
    said = {"late": "ended after the summary", "unreached": "not reached"}.get(case.state)
    if case.state == "interrupted" and case.elapsed_seconds:
        said = f"interrupted after at least {format_duration(case.elapsed_seconds)}"
    before = f"; it took {format_duration(case.seconds_before)}" if case.seconds_before else ""
    return f"{said or case.state}{before and f'{before} before'}"


def in_brief(comparison: Comparison) -> str:
    """Say only what is notably worse or different, and only a few of each kind."""
    kinds = (
        [_difference(each) for each in comparison.metrics if _is_notable(each)],
        [f"{case.name}: {gap_in(case)}" for case in comparison.cases],
        [_difference(each) for each in comparison.resources if _is_notable_use(each)],
        [_change(change) for change in comparison.changes],
    )
    lines = []
    for kind in kinds:
        lines += kind[:_MOST_OF_A_KIND]
        lines += [f"and {len(kind) - _MOST_OF_A_KIND} more"] if kind[_MOST_OF_A_KIND:] else []
    return printable("\n".join(lines)) or "Nothing that was recorded is notably different."


def _is_notable(each: Difference) -> bool:
    return each.is_worse and (each.times_worse or _WORTH_SAYING) >= _WORTH_SAYING


def _is_notable_use(each: Difference) -> bool:
    least = _LEAST_BYTES if each.unit == "B" else _LEAST_SECONDS
    return _is_notable(each) and (each.after or 0) - (each.before or 0) >= least


def _difference(each: Difference) -> str:
    before, after = amounts(each)
    return f"{each.name}: {change_in(each)}, {before} -> {after}"


def _change(change: Change) -> str:
    return f"{change.what}: {one_line(change.before)} -> {one_line(change.after)}"


def one_line(text: str | None) -> str:
    words = " ".join(("(none)" if text is None else text).split())
    return words if len(words) <= 80 else f"{words[:77]}..."
