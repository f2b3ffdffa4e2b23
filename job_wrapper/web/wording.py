"""A record's values as people read them. Each of these takes whatever a record may hold."""

import json
import re
from collections.abc import Mapping
from typing import Any

from job_wrapper.analysis.regressions import Point, times_worse
from job_wrapper.analysis.runs import Run
from job_wrapper.record.metric_units import Direction, format_value
from job_wrapper.units import counted, finite, format_duration, format_size

_TONES = {
    "good": "passed passing success finished ok improved mended ready better",
    "bad": "failed timeout failing consistently_failing jailed regressed interrupted blocked worse",
    "doubt": "flaky suspect unjudged late unreached missing incomplete stale",
    "other": "infra_error infra_timeout lost waived accepted",
    "busy": "running cancelling",
}
_TONE_OF = {word: tone for tone, words in _TONES.items() for word in words.split()}

MEANINGS = {
    "regressed": "a metric has got worse and stayed so. It blocks until it is mended or accepted.",
    "suspect": "a metric looks worse, and more runs will tell. Until then nothing is proven.",
    "missing": "no full run of this commit has passed or failed.",
    "waived": "a person has let this failure through, for a time.",
    "unstable": "the suite says “stable: false”, so this test never holds a release up.",
    "stale": "it has had no result for two of its scheduled builds, or for a month.",
    "flaky": "it passed only on a retry, or has failed and passed by turns.",
    "consistently_failing": "its last two results were failures.",
    "jailed": "it has failed three or more times in a row. It still blocks, and a pass frees it.",
}


def tone(word: Any) -> str:
    """The class that colours a status, a state or a verdict."""
    return _TONE_OF.get(str(word), "none")


def words(name: Any) -> str:
    return str(name).replace("_", " ")


def when(moment: str | None) -> str:
    return (moment or "")[:16].replace("T", " ")


def run_title(title: str) -> str:
    """Show a run's id as the time that it holds. A label stays as it is."""
    return re.sub(r"^(\d{4})(\d\d)(\d\d)-(\d\d)(\d\d)\d\d-\d{3}-\w+$", r"\1-\2-\3 \4:\5", title)


def duration(seconds: Any) -> str:
    return "" if (exact := finite(seconds)) is None else format_duration(exact)


def size(value: Any) -> str:
    return "" if (exact := finite(value)) is None else format_size(exact)


def number(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, str) or (exact := finite(value)) is None:
        return (value if isinstance(value, str) else json.dumps(value))[:60]
    return f"{exact:,.0f}" if 1000 <= abs(exact) < 1e12 else f"{exact:.4g}"


def short_number(value: float) -> str:
    for scale, suffix in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if scale <= abs(value) < 1e15:
            return f"{value / scale:.4g}{suffix}"
    return f"{value:.4g}"


def amount(value: Any, unit: str | None) -> str:
    """A metric's value, which is in its base unit."""
    if not unit or (exact := finite(value)) is None:
        return number(value)
    return format_value(exact, unit[:20])


def change(before: float | None, after: float | None, better: Direction | None) -> str:
    if before is None or after is None:
        return ""
    if before == after:
        return "same"
    if not better:
        return (
            f"{after / before - 1:+.1%}" if before > 0 and abs(after) < 1e6 * before else "changed"
        )
    word = "worse" if (after > before) == (better == "lower") else "better"
    if not (worse := times_worse(before, after, better)):
        return word
    factor = max(worse, 1 / worse)
    return f"{factor:.2f}\N{MULTIPLICATION SIGN} {word}" if factor >= 1.005 else "about the same"


def build_title(point: Point | Run, tags: Mapping[str, str]) -> str:
    """Its label, tag or commit, or failing those its time."""
    commit = (point.git_commit if isinstance(point, Run) else point.commit) or ""
    return point.label or tags.get(commit) or commit[:7] or when(point.started_at) or point.run_id


def web_address(value: Any) -> str | None:
    """A record's link is followed only if it is one: `javascript:` is not."""
    return value if isinstance(value, str) and value.startswith(("https://", "http://")) else None


FILTERS = (
    tone,
    words,
    counted,
    when,
    run_title,
    duration,
    size,
    number,
    amount,
    change,
    build_title,
    web_address,
)
