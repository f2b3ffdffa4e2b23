"""Replacing secrets in text, and in a stream however it is cut into chunks."""

import functools
import json
import os
import re
import shlex
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from job_wrapper.masking.searching import Needles, spans_of, unfinished_from
from job_wrapper.masking.secrets import NO_DIGEST, NO_PORT, find_secrets, forms_of, in_base64
from job_wrapper.masking.wrapped import WrappedBase64
from job_wrapper.record.aliases import ALIAS, alias_of
from job_wrapper.record.context import RecordedTest

MASK = b"***"

_USER = rb'[^\s/:@"\[]{0,256}'
_PASSWORD_BYTE = rb'[^\s/"]'
_URL_PASSWORD = re.compile(
    rb"://%s:%s(%s{1,2048})@%s" % (_USER, NO_PORT.encode(), _PASSWORD_BYTE, NO_DIGEST.encode())
)
_UNFINISHED_PASSWORD = re.compile(rb"://%s:(%s{0,2048})\Z" % (_USER, _PASSWORD_BYTE))
_UNFINISHED_USER = re.compile(rb":(/(/%s:?)?)?\Z" % _USER)
_JSON_TOKEN = re.compile(rb'"[^"]*"|[-+.\w]+')
_AFTER_KEY = re.compile(rb"\s*:")
# Ray's format, benchmark tools and lists of results keep a metric's name under these keys.
_NAME_KEYS = (
    *("perf_metric_name", "name", "fullname", "run_name", "jobname", "FullName", "command"),
    *("benchmark", "metric", "test", "case", "label", "id"),
)
_BEFORE_METRIC_NAME = rb'"(%s)"\s*:\s*\Z' % "|".join(_NAME_KEYS).encode()
_TEXT_VALUE = re.compile(rb'"(?<!"perf_metric_name")\s*:\s*"[^"]*')
# The results' own vocabulary. Masked, it would hide the metrics that it declares.
_OUR_KEYS = re.compile(r"perf_metric(s|_name|_value|_type)|last_update")
_SHORTEST_LINE = 4
_LONGEST_USER = 3 + 256 + 1
_LONGEST_URL = _LONGEST_USER + 2048
_MOST_HELD = 1 << 20


class Masker:
    def __init__(self, secrets: Iterable[str]) -> None:
        self.secrets = frozenset(secrets)
        self._forms = {form for secret in self.secrets for form in forms_of(secret)}
        encoded = {form.encode() for secret in self.secrets for form in in_base64(secret)}
        self._wrapped = WrappedBase64(encoded)
        self._needles = Needles({*(self._forms - encoded), *self._wrapped.clues})
        self._settled_names: dict[str, str] = {}

    @classmethod
    def for_environment(cls, commands: Iterable[str] = (), more: Iterable[str] = ()) -> "Masker":
        """Masks this process's secrets, those that `commands` assign, and the variables `more`."""
        return cls(find_secrets(os.environ, commands, more))

    @classmethod
    def for_arguments(cls, arguments: list[str]) -> "Masker":
        """An argument may be a whole command, or the value of the flag before it."""
        return cls.for_environment([*arguments, shlex.join(arguments)])

    @classmethod
    def for_run(
        cls, name: str, commands: list[str], named: Iterable[str], test: RecordedTest | None
    ) -> "Masker":
        """For a suite's test, it masks the name exactly as the runner did, on any machine."""
        test = test or RecordedTest()
        named = [*named, *test.secret_variables]
        masker = cls.for_environment(commands, named)
        if test.name is not None:
            masker._settled_names[name] = test.name
        return masker

    def mask_name(self, name: str) -> str:
        """Mask the name of a test, a case or a metric. Aliases keep different names apart."""
        if name in self._settled_names:
            return self._settled_names[name]
        data = _encode(name)
        return _replace(data, self.spans(data), 0, len(data), _alias).decode(errors="replace")

    def unmask_name(self, name: str) -> str:
        """Put back the secrets that this masker knows. The result is for matching, not showing."""

        def text_of(alias: re.Match[str]) -> str:
            # An alias is slow to make, so the likely forms come first.
            forms = (*map(os.fsencode, self.secrets), *self._short_lines, *self._forms)
            return next((os.fsdecode(f) for f in forms if alias_of(f) == alias[0]), alias[0])

        return ALIAS.sub(text_of, name)

    def mask_part(
        self, line: str, start: int, end: int, *, is_name: bool = False, is_cut: bool = False
    ) -> str:
        """Mask line[start:end], with any piece of a secret that goes on outside of it.

        `is_cut` says that the line's end is missing.
        """
        data = _encode(line)
        found = self.spans(data)
        for piece in self._short_lines:
            found += [(0, len(piece))] if data.startswith(piece) else []
            found += [(len(data) - len(piece), len(data))] if data.endswith(piece) else []
        begin, cut = len(_encode(line[:start])), len(_encode(line[:end]))
        if is_cut:
            cut = min(cut, self.undecided_from(data))
        masked = _replace(data, _merge(found), begin, cut, _alias if is_name else _mask)
        return masked.decode(errors="replace")

    @functools.cached_property
    def _short_lines(self) -> set[bytes]:
        """The lines of secrets that are too short to be masked wherever they stand."""
        lines = {os.fsencode(line) for secret in self.secrets for line in secret.splitlines()}
        return {line for line in lines - self._forms if len(line.strip()) >= _SHORTEST_LINE}

    def mask(self, data: bytes) -> bytes:
        return _replace(data, self.spans(data), 0, len(data))

    def mask_text(self, text: str) -> str:
        return self.mask(_encode(text)).decode(errors="replace")

    def mask_json(self, document: bytes) -> bytes:
        """Keeps valid JSON valid, names distinct, and a number whole unless it is the secret."""
        spans = self.spans(document)
        masked, copied = bytearray(), 0
        for start, end in _json_tokens_at(document, spans) if spans else ():
            token = document[start:end]
            if token.startswith(b'"'):
                token = self._mask_json_text(token, _is_name_at(document, start, end))
            elif token in self._forms:
                token = b'"%s"' % MASK
            masked += document[copied:start] + token
            copied = end
        return bytes(masked) + document[copied:]

    def _mask_json_text(self, token: bytes, is_name: bool) -> bytes:
        # Decoded first, so that no escape is cut and an alias does not depend on the escapes.
        try:
            text = json.loads(token)
        except ValueError:
            token = b'"%s"' % self.mask(token[1:-1])
        else:
            if is_name and _OUR_KEYS.fullmatch(text):
                return token
            masked = self.mask_name(text) if is_name else self.mask_text(text)
            token = json.dumps(masked, ensure_ascii=False).encode()
        # A secret with a backslash may have been written without escaping.
        raw = token[1:-1]
        if self.knows_secret_in(raw):
            return b'"%s"' % (_alias(raw) if is_name else MASK)
        return token

    def mask_results(self, value: Any, key: str = "") -> Any:
        """Mask results that have been parsed, by the rules of `mask_json`."""
        if isinstance(value, dict):
            return {
                k if _OUR_KEYS.fullmatch(k) else self.mask_name(k): self.mask_results(item, k)
                for k, item in value.items()
            }
        if isinstance(value, list):
            return [self.mask_results(item) for item in value]
        if isinstance(value, str):
            return self.mask_name(value) if key in _NAME_KEYS else self.mask_text(value)
        return MASK.decode() if str(value).encode() in self._forms else value

    def mask_values(self, value: Any) -> Any:
        """Mask every string inside plain data."""
        if isinstance(value, dict):
            return {key: self.mask_values(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.mask_values(item) for item in value]
        return self.mask_text(value) if isinstance(value, str) else value

    def spans(self, data: bytes) -> list[tuple[int, int]]:
        """Where the secrets are, in order. Those that overlap make one span."""
        # Looking for one byte is many times faster than the pattern, and usually settles it.
        found = [match.span(1) for match in _URL_PASSWORD.finditer(data)] if b"@" in data else []
        return _merge([*found, *self._known_spans(data)])

    def knows_secret_in(self, data: bytes) -> bool:
        """What only looks like a URL's password does not count, since random bytes have that."""
        return any(self._known_spans(data))

    def _known_spans(self, data: bytes) -> Iterator[tuple[int, int]]:
        found = self._needles.found_in(data)
        for form in self._forms.intersection(found):
            yield from spans_of(form, data)
        yield from self._wrapped.spans(data, found)

    def undecided_from(self, data: bytes) -> int:
        """Where the tail begins that more data could turn into a secret."""
        url = _UNFINISHED_PASSWORD.search(data, max(0, len(data) - _LONGEST_URL))
        starts = [unfinished_from(data, form) for form in self._forms]
        return min(url.start(1) if url else len(data), self._wrapped.undecided_from(data), *starts)

    def context_of(self, data: bytes, spans: list[tuple[int, int]], cut: int) -> bytes:
        """The end of data[:cut] that is needed to recognise a secret that goes on after it.

        It is mostly empty, which spares copying the next chunk to put it in front.
        """
        earliest = max(0, cut - _LONGEST_USER)
        url = _UNFINISHED_USER.search(data, earliest, cut)
        starts = [start for start, end in spans if end > cut]
        starts += [url.start() if url else cut, self._wrapped.undecided_from(data, shortest=1)]
        return data[max(earliest, min(starts)) : cut]


class MaskedStream:
    """Holds back only what may be the start of a secret, until the next chunk decides.

    `is_json` keeps names apart in a results file that is too large for `mask_json`.
    """

    def __init__(self, masker: Masker, *, is_json: bool = False) -> None:
        self._masker = masker
        self._is_json = is_json
        self._passed = b""  # already returned, and needed to recognise what goes on from it
        self._held = b""

    def feed(self, chunk: bytes) -> bytes:
        data = self._passed + self._held + chunk
        begin, spans = len(self._passed), self._masker.spans(data)
        cut = self._masker.undecided_from(data)
        for start, end in spans:
            if start < cut < end and len(data) - start < _MOST_HELD:
                cut = start
        cut = max(cut, begin)
        self._passed, self._held = self._masker.context_of(data, spans, cut), data[cut:]
        return self._masked(data, spans, begin, cut) if cut > begin else b""

    def flush(self) -> bytes:
        data, begin = self._passed + self._held, len(self._passed)
        self._passed = self._held = b""
        return self._masked(data, self._masker.spans(data), begin, len(data))

    def _masked(self, data: bytes, spans: list[tuple[int, int]], begin: int, cut: int) -> bytes:
        if not (self._is_json and spans):
            return _replace(data, spans, begin, cut)
        # A value that began in an earlier chunk keeps its alias, which does no harm.
        masked, alias = _replace(data, spans, begin, cut, _alias), ALIAS.pattern.encode()
        return _TEXT_VALUE.sub(lambda value: re.sub(alias, MASK, value[0]), masked)


def _json_tokens_at(document: bytes, spans: list[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """The strings and numbers that the spans touch. A document may have millions of others."""
    plain = document.replace(b"\\\\", b"..").replace(b'\\"', b"..")  # now every quote is real
    done = 0
    for start, end in spans:
        if plain.count(b'"', done, start) % 2:
            start = plain.rindex(b'"', done, start)
        elif plain[start - 1 : start] != b'"':
            start -= 1  # to see whether a number began earlier
        if done < end:
            done = max(done, start)
            while (token := _JSON_TOKEN.search(plain, done)) and token.start() < end:
                yield token.span()
                done = token.end()


def _is_name_at(document: bytes, start: int, end: int) -> bool:
    return bool(
        _AFTER_KEY.match(document, end)
        or re.compile(_BEFORE_METRIC_NAME).search(document, max(0, start - 200), start)
    )


def _encode(text: str) -> bytes:
    try:
        return text.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        return text.encode(errors="replace")


def _merge(found: list[tuple[int, int]]) -> list[tuple[int, int]]:
    spans: list[tuple[int, int]] = []
    for start, end in sorted(found):
        if spans and start < spans[-1][1]:
            spans[-1] = spans[-1][0], max(end, spans[-1][1])
        else:
            spans.append((start, end))
    return spans


def _mask(_secret: bytes) -> bytes:
    return MASK


def _alias(secret: bytes) -> bytes:
    return alias_of(secret).encode()


def _replace(
    data: bytes,
    spans: list[tuple[int, int]],
    begin: int,
    cut: int,
    stand_in: Callable[[bytes], bytes] = _mask,
) -> bytes:
    """data[begin:cut], masked."""
    pieces = []
    for start, end in spans:
        if end > begin and start < cut:
            pieces += [data[begin:start], stand_in(data[max(begin, start) : min(end, cut)])]
            begin = end
    return b"".join([*pieces, data[begin:cut]])
