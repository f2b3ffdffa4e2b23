"""What a tool's reader is given, and what it gives back."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from job_wrapper.record.case import Case

if TYPE_CHECKING:  # Every run scans its log, and most never make a metric.
    from job_wrapper.record.metric import Better

LARGEST_FILE = 256 << 20
MOST_METRICS = 250_000


class Unreadable(Exception):
    """The text ends a sentence that starts with the file's name: "declares XML entities"."""


class Document(NamedTuple):
    """A results file."""

    name: str
    content: bytes
    text: str
    json: Any  # None if it is not JSON. Of a file that was cut off, the whole entries.


class Reading(NamedTuple):
    """One report of a figure, as it was written. Reports that share a name become one metric."""

    name: str
    value: Any  # A number, a list of samples, or whatever stood in their place.
    unit: str | None = None  # As the source spells it, such as `ns/op`.
    better: "Better | None" = None  # None leaves it to `unit` and `key`.
    key: str = ""  # Words that say what is measured. A benchmark's name says nothing of that.
    error: str | None = None  # Why the benchmark gave no result.
    deviation: float | None = None
    is_plain: bool = False  # The workload wrote it, so a limit without a unit is in `unit`.


class Report:
    """All that one reader found in one file or stream."""

    def __init__(self, tool: str, context: Any = None) -> None:
        self.tool = tool
        self.context = context  # The tool's notes on the machine.
        self.readings: list[Reading] = []
        self.cases: list[Case] = []
        # Each ends a sentence that starts with the source's name. A message says that something
        # was not read, so that a limit with a glob cannot pass; a remark has no such effect.
        self.messages: list[str] = []
        self.remarks: list[str] = []

    def add(
        self, entries: Iterable[Any], read: Callable[[Any], Iterable[Reading] | None]
    ) -> "Report":
        """An entry of an unexpected shape costs a message, and the others are still read."""
        faults = []
        for number, entry in enumerate(entries, 1):
            try:
                self.readings += list(read(entry) or ())
            except KeyError as error:
                faults.append(f"entry {number} lacks {error}")
            except (TypeError, ValueError, AttributeError, IndexError) as error:
                faults.append(f"entry {number} has an unexpected shape ({error})")
        if faults:
            others = f", and {len(faults) - 1} more are left out too" if faults[1:] else ""
            self.messages.append(f"is not all as {self.tool} writes it: {faults[0]}{others}")
        return self


class FileReader(Protocol):
    """A module or an object. Other packages name theirs in the entry points job_wrapper.formats."""

    def recognises(self, document: Document) -> bool: ...

    def read(self, document: Document) -> Report: ...


class Cue(NamedTuple):
    """A cheap test for lines that a reader wants: `text`, followed by the pattern `then`."""

    text: bytes
    then: bytes = b""


class LineReader(Protocol):
    """It gets each line that has one of its cues, after the few lines before that one."""

    cues: tuple[Cue, ...]  # These are searched for only once the tool has been seen.

    def read_line(self, line: str) -> None: ...

    def report(self) -> Report: ...


def first_entry(document: Document, key: str) -> dict[str, Any]:
    """The first object of the list under `key`, which is where tools differ in shape."""
    entries = document.json.get(key) if isinstance(document.json, dict) else None
    first = entries[0] if isinstance(entries, list) and entries else None
    return first if isinstance(first, dict) else {}


def has_keys(document: Document, *keys: str) -> bool:
    return isinstance(document.json, dict) and all(key in document.json for key in keys)


def with_parameters(name: str, parameters: dict[str, Any]) -> str:
    """Round brackets, since square ones would have to be escaped in a glob."""
    listed = ",".join(f"{key}={value}" for key, value in sorted(parameters.items()))
    return f"{name}({listed})" if listed else name
