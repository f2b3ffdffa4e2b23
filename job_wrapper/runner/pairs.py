"""Running two checkouts in pairs: one after the other in random order, or both at once."""

import os
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from job_wrapper.record.metric import Metric
from job_wrapper.record.run import RunRecord
from job_wrapper.record.verdict import Code, Verdict
from job_wrapper.runner.checkouts import Checkout, discard

CPU_TIME = "cpu_seconds"
# By chance alone, so many runs that break a limit are all HEAD's in one case of 32.
_BREAKS_THAT_PROVE = 5

Numbers = dict[str, Metric]


class SideFailed(Exception):
    """A run did not get through, so it has no numbers to compare. Its record is kept."""

    def __init__(self, side: Checkout, record: RunRecord) -> None:
        super().__init__(f"{side.title} failed: {record.verdict.reason} (run {record.run_id})")
        self.side, self.record = side, record


class Pairs:
    def __init__(self, base: Checkout, head: Checkout) -> None:
        self.sides = base, head
        # With these, both sides run at once on them.
        self.shared_cores: set[int] = set()
        self._runs_alone = Counter[Checkout]()
        # For each side and limit, what each run that broke it said.
        self._breaks: dict[Checkout, dict[object, list[str]]] = {base: {}, head: {}}

    def warm_up(self, side: Checkout) -> RunRecord:
        """A first run fills caches and compiles, so it is not like the others and is in no pair."""
        return self._checked(side, side.run())

    def next(self) -> tuple[Numbers, Numbers]:
        """Run a pair, or raise SideFailed. The statistics need a coin to decide the order."""
        order = random.sample(self.sides, 2)
        if self.shared_cores:
            with ThreadPoolExecutor(2) as threads:
                records = list(threads.map(self._run_on_shared_cores, order))
            numbers = {side: self._read(side, it) for side, it in zip(order, records, strict=True)}
        else:
            numbers = {side: self._read(side, side.run()) for side in order}
        return numbers[self.sides[0]], numbers[self.sides[1]]

    def verdict_on_limits(self) -> Verdict | None:
        """Return None if HEAD broke no limit. One that BASE breaks too is not HEAD's fault."""
        base, head = (self._breaks[side] for side in self.sides)
        if not head:
            return None
        if not (new := [messages for limit, messages in head.items() if limit not in base]):
            first = next(iter(head.values()))[0]
            return Verdict.of(Code.PASSED, f"Both sides broke a limit: {first}.")
        messages, runs = max(new, key=len), self._runs_alone[self.sides[1]]
        is_proved = len(messages) >= min(runs, _BREAKS_THAT_PROVE)
        return Verdict.of(
            Code.LIMIT_BROKEN if is_proved else Code.RESULTS_UNOBTAINABLE,
            f"HEAD broke a limit in {len(messages)} of {runs} run(s), and BASE in none: "
            f"{messages[0]}.",
        )

    def _run_on_shared_cores(self, side: Checkout) -> RunRecord:
        # On Linux this binds only this thread, and all that it starts.
        os.sched_setaffinity(0, self.shared_cores)
        return side.run()

    def _read(self, side: Checkout, record: RunRecord) -> Numbers:
        numbers = numbers_of(self._checked(side, record), bool(self.shared_cores))
        discard(record)
        return numbers

    def _checked(self, side: Checkout, record: RunRecord) -> RunRecord:
        if not record.verdict.ran_through:
            raise SideFailed(side, record)
        if not self.shared_cores:  # Sharing cores would break a limit on time.
            self._runs_alone[side] += 1
            # To lack a metric that is new at HEAD is not the same as to be beyond its limit.
            broken = {(it.metric, it.value is None): it.message for it in record.verdict.violations}
            for limit, message in broken.items():
                self._breaks[side].setdefault(limit, []).append(message.rstrip("."))
        return record


def numbers_of(record: RunRecord, with_cpu_time: bool = False) -> Numbers:
    numbers = {each.name: each for each in record.metrics}
    if with_cpu_time and (seconds := record.summary.resources.get(CPU_TIME)) is not None:
        numbers[CPU_TIME] = Metric(CPU_TIME, seconds, "s", "lower")
    return numbers
