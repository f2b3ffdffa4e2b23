"""A run's log, which Anyscale keeps as a list of chunks."""

from collections.abc import Iterable

from job_wrapper.backends.anyscale.api import Chunk
from job_wrapper.backends.kit import marks

_TAIL_BYTES = 32 << 10


class Log:
    """Counts bytes, not chunks: a chunk may grow, and an ended job's log is cut up afresh."""

    def __init__(self) -> None:
        self._given = 0
        self._tail = b""
        self._lengths: dict[tuple[str, int, bool], int] = {}

    def read(self, listed: Iterable[Chunk]) -> bytes:
        """What is new. Nothing counts as read until it is returned, so a Fault leaves no gap."""
        chunks, position, new = list(listed), 0, bytearray()
        for chunk in chunks:
            is_last = chunk is chunks[-1]
            key = chunk.name, chunk.size, is_last
            if key not in self._lengths or position + self._lengths[key] > self._given:
                content = chunk.download()
                if content and not is_last and not content.endswith(b"\n"):
                    content += b"\n"  # the SDK, too, takes a chunk's end for a line's
                self._lengths[key] = len(content)
                new += content[max(0, self._given - position) :]
            position += self._lengths[key]
            if len(new) > 16 << 20:
                break
        self._given += len(new)
        self._tail = (self._tail + new)[-_TAIL_BYTES:]
        return bytes(new)

    def is_complete(self, run_id: str, has_bucket: bool) -> bool:
        """Whether the wrapper's last line has come. A record for no bucket goes before it."""
        tail = self._tail
        if marked := list(marks.pattern(run_id).finditer(tail)):
            if marked[-1]["refusal"] is not None:
                return True
            tail = tail[marked[-1].end() :]
        elif not has_bucket:
            return False
        return bool(marks.summary_in(tail, run_id))
