"""A segment: one object of a test's index in a store. It is written once, and never changed.

It is gzipped text, whose checksum shows any damage. The first line is a header in JSON. Each other
line is a run: its folder's name, its row, its numbers and its summary, with tabs between them.
"""

import gzip
import json
import zlib
from dataclasses import dataclass, field

from job_wrapper.analysis.runs import Run, values_of
from job_wrapper.history.entries import Entry
from job_wrapper.history.notes import Note
from job_wrapper.history.replay import Checkpoint
from job_wrapper.record.home import new_run_id

# Raise the number with any change to an entry or to what it means. Each version then has an index
# of its own, so agents of several can share a store. No test's folder begins with a dot.
FOLDER = ".index/1"

_SUFFIX = ".tsv.gz"


@dataclass
class Segment:
    entries: dict[str, Entry] = field(default_factory=dict)  # by the name of the run's folder
    replaces: list[str] = field(default_factory=list)  # the segments that were merged into it
    not_runs: list[str] = field(default_factory=list)  # folders that need no second look
    notes: dict[str, Note] = field(default_factory=dict)  # copies, which save a request each
    checkpoints: list[Checkpoint] = field(default_factory=list)

    def encode(self) -> bytes:
        lines = [json.dumps({key: each for key, each in vars(self).items() if key != "entries"})]
        for folder, entry in sorted(self.entries.items()):
            row = json.dumps([entry.progress, entry.files, *values_of(entry.run)])
            lines.append("\t".join((folder, row, entry.numbers, entry.summary)))
        return gzip.compress("\n".join(lines).encode(), compresslevel=6)

    @classmethod
    def decode(cls, content: bytes) -> "Segment | None":
        """Return None if the content is damaged."""
        try:
            header, *lines = gzip.decompress(content).decode().split("\n")
            segment = cls(**json.loads(header))
            segment.checkpoints = [Checkpoint(*each) for each in segment.checkpoints]
            parts = [line.split("\t") for line in lines]
            rows = json.loads(f"[{','.join(each[1] for each in parts)}]")  # quicker than one by one
            for (folder, _, numbers, summary), row in zip(parts, rows, strict=True):
                segment.entries[folder] = Entry(Run(*row[2:]), row[0], numbers, summary, row[1])
        except (OSError, EOFError, zlib.error, ValueError, TypeError, LookupError, RecursionError):
            return None
        return segment


def new_name(generation: int) -> str:
    """A merged segment's generation is above those of all that it replaces. Others have 0."""
    return f"{generation:08d}-{new_run_id()}{_SUFFIX}"


def generation_of(name: str) -> int | None:
    """The generation that a segment's name gives, or None if it is no segment's name."""
    number = name.partition("-")[0]
    return int(number) if number.isdecimal() and name.endswith(_SUFFIX) else None
