"""Our own messages: in the shape of Ray's for people, or as JSON lines."""

import importlib
import json
import sys
import time
from collections.abc import Callable, MutableMapping
from types import ModuleType
from typing import Any

from job_wrapper.masking.masker import Masker
from job_wrapper.record.summary import timestamp


class _Deferred(ModuleType):
    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("__"):  # the import system looks at these
            raise AttributeError(attribute)
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]
        return getattr(importlib.import_module(self.__name__), attribute)


# structlog loads these for colours and async logging, neither of which we use. With them,
# `run true` takes 45% more CPU time. So two seem not to be installed, and three load on first use.
_STAND_INS: dict[str, Any] = dict.fromkeys(["rich", "colorama"])
_STAND_INS |= {name: _Deferred(name) for name in ("asyncio", "pickle", "uuid")}
sys.modules.update({name: _STAND_INS[name] for name in _STAND_INS.keys() - sys.modules.keys()})
try:
    import structlog
    from structlog.processors import CallsiteParameter, CallsiteParameterAdder
finally:
    for name, stand_in in _STAND_INS.items():
        if name in sys.modules and sys.modules[name] is stand_in:
            del sys.modules[name]

Logger = structlog.typing.FilteringBoundLogger
_Event = MutableMapping[str, Any]


class _Sink:
    def __init__(self, write: Callable[[bytes], None]) -> None:
        self.info = self.warning = self.error = lambda line: write(line.encode())


def make_logger(
    write: Callable[[bytes], None], log_format: str, masker: Masker, run_id: str
) -> Logger:
    """`bare=True` on a message leaves out the prefix. Other keywords show only in JSON."""
    logger: Logger = structlog.wrap_logger(
        _Sink(write),
        wrapper_class=structlog.make_filtering_bound_logger(0),
        processors=[
            structlog.processors.add_log_level,
            CallsiteParameterAdder([CallsiteParameter.FILENAME, CallsiteParameter.LINENO]),
            lambda _logger, _method, event: masker.mask_values(event),
            _as_json if log_format == "json" else _as_text,
        ],
    ).bind(run_id=run_id)
    return logger


def _as_json(_logger: object, _method: str, event: _Event) -> str:
    event.pop("bare", None)
    return json.dumps({"timestamp": timestamp(time.time()), **event})


def _as_text(_logger: object, _method: str, event: _Event) -> str:
    if event.get("bare"):
        return str(event["event"])
    now = time.time()
    when = f"{time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(now))},{int(now % 1 * 1000):03d}"
    where = f"{event['filename']}: {event['lineno']}"
    return f"[{event['level'].upper()} {when}] {where}  {event['event']}"
