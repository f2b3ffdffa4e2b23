"""YAML to mappings, lists and text that know their lines.

Scalars stay as written, and the key that takes one decides its type, so `python: 3.10` is not
3.1 and `script: true` is a command. The tree is built here from the parser's events because
PyYAML's composer recurses in C, where deep nesting ends the process.
"""

import codecs
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from job_wrapper.suite.faults import Findings, Unreadable, quoted

LOADER: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
LARGEST_FILE = 16 << 20
MOST_TESTS = 100_000
DEEPEST = 40
# A value's weight is about the work of copying it: its characters, and this much for each node.
NODE_WEIGHT = 16
_HEAVIEST_FILE = 4 * LARGEST_FILE

_ALIAS = re.compile(rb"\*(?<=[\s\[,]\*)([\w-]+)(?=[\s\],}])")
_NULLS = {"", "~", "null", "Null", "NULL"}
_NOT_TEXT = "is not text; save it as UTF-8"
_CORE = "tag:yaml.org,2002:"
_TYPED_TAGS = {f"{_CORE}{name}" for name in ("int", "float", "bool", "null")}
_TAGS = {None, "!", f"{_CORE}str", f"{_CORE}map", f"{_CORE}seq", *_TYPED_TAGS}


class Unquoted(str):
    """Text that YAML itself might have read as a number, a date or a boolean."""

    __slots__ = ()


class Table(dict[str, Any]):
    __slots__ = ("line", "lines")

    def __init__(self, line: int = 0) -> None:
        self.line = line
        self.lines: dict[str, int] = {}

    def put(self, key: str, value: Any, line: int) -> None:
        self[key], self.lines[key] = value, line

    def without(self, *keys: str) -> "Table":
        copy = Table(self.line)
        copy.update(self)
        copy.lines.update(self.lines)
        for key in keys:
            copy.pop(key, None)
        return copy


class Items(list[Any]):
    __slots__ = ("line", "lines")

    def __init__(self, line: int = 0) -> None:
        self.line = line
        self.lines: list[int] = []

    def add(self, value: Any, line: int) -> None:
        self.append(value)
        self.lines.append(line)


def as_python_prints(value: Any) -> str:
    """The text that Ray makes of a scalar, where `yes` becomes True and `1.10` becomes 1.1."""
    if isinstance(value, Unquoted):
        loader = yaml.SafeLoader("")
        tag = loader.resolve(yaml.ScalarNode, value, (True, False))  # type: ignore[no-untyped-call]
        try:
            return str(loader.construct_object(yaml.ScalarNode(tag, value)))
        except (yaml.YAMLError, ValueError):
            return str(value)
    return str(value)


def read_bytes(path: Path, most: int = LARGEST_FILE) -> bytes:
    """The file as UTF-8 with no byte-order mark, if a mark says how it was saved."""
    try:
        with path.open("rb") as file:
            data = file.read(most + 1)
    except OSError as error:
        raise Unreadable(0, f"cannot be read: {error.strerror}") from None
    if len(data) > most:
        raise Unreadable(0, f"is larger than {most >> 20} MiB")
    if not data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.removeprefix(codecs.BOM_UTF8)
    try:
        return data.decode("utf-16").encode()
    except UnicodeError:
        raise Unreadable(0, _NOT_TEXT) from None


def read_text(path: Path, most: int = LARGEST_FILE) -> str:
    data = read_bytes(path, most)
    try:
        return re.sub("\r\n?", "\n", data.decode())
    except UnicodeDecodeError as error:
        raise Unreadable(0, f"{_NOT_TEXT} (line {_line_at(data, error.start)})") from None


def read_yaml(data: bytes, findings: Findings) -> Any:
    aliases = Counter(match[1].decode() for match in _ALIAS.finditer(data))
    try:
        return _build(LOADER(data), aliases, findings)
    except yaml.MarkedYAMLError as error:
        raise _syntax_fault(error, data) from None
    except yaml.reader.ReaderError as error:
        line = _line_at(data, error.position)
        raise Unreadable(line, f"is not text ({error.reason}); save it as UTF-8") from None


def _line_at(data: bytes, position: int) -> int:
    return data.count(b"\n", 0, position) + 1


def _syntax_fault(error: yaml.MarkedYAMLError, data: bytes) -> Unreadable:
    # The parser's own message quotes the line, which may hold a secret.
    line = error.problem_mark.line + 1 if error.problem_mark else 0
    message = f"is not valid YAML: {error.problem}"
    if error.context and error.context_mark:
        message += f" ({error.context} from line {error.context_mark.line + 1})"
    text = b"".join(data.splitlines()[line - 1 : line])
    if b"\t" in text:
        message += "; indent with spaces, not tabs"
    elif "\xa0".encode() in data:
        message += "; the file has no-break spaces, which do not count as spaces"
    elif b"{{" in text or b"*" in text or text.count(b": ") > 1:
        message += "; quote text that starts with {{ or *, or that holds a colon and a space"
    return Unreadable(line, message)


@dataclass(slots=True)
class _Open:
    """A mapping or list whose end has not come yet."""

    value: Table | Items
    anchor: str | None
    weight_before: int
    height: int = 1
    key: str | None = None
    key_line: int = 0

    def take(self, value: Any, line: int, findings: Findings) -> None:
        if isinstance(self.value, Items):
            self.value.add(value, line)
        elif self.key is not None:
            _set(self.value, self.key, value, self.key_line, findings)
            self.key = None
        elif isinstance(value, Table | Items):
            raise Unreadable(line, "a key must be text; quote a value that starts with {{")
        else:
            self.key, self.key_line = "null" if value is None else str(value), line


def _build(parser: Any, aliases: Counter[str], findings: Findings) -> Any:
    """`aliases` counts each anchor's uses, so that too many are refused before they are read."""
    documents = Items()
    stack = [_Open(documents, None, 0)]
    anchors: dict[str, tuple[Any, int, int]] = {}
    weight = weight_of_aliases = 0
    value: Any
    while (event := parser.get_event()) is not None:
        kind, line, before, height = type(event), event.start_mark.line + 1, weight, 0
        if kind is yaml.ScalarEvent:
            value, anchor = _scalar(event, line), event.anchor
            weight += NODE_WEIGHT + len(event.value)
        elif kind is yaml.MappingStartEvent or kind is yaml.SequenceStartEvent:
            _check_tag(event, line)
            opened = Table(line) if kind is yaml.MappingStartEvent else Items(line)
            stack.append(_Open(opened, event.anchor, weight))
            weight += NODE_WEIGHT
            _check_depth(len(stack), line)
            continue
        elif kind is yaml.MappingEndEvent or kind is yaml.SequenceEndEvent:
            done = stack.pop()
            value, anchor, before, height = done.value, done.anchor, done.weight_before, done.height
            line = value.line
            if isinstance(value, Table) and "<<" in value:
                _apply_merge_key(value)
        elif kind is yaml.AliasEvent:
            if event.anchor not in anchors:
                name = quoted(f"*{event.anchor}")
                raise Unreadable(line, f"{name} refers to no anchor that ends before it")
            value, added, height = anchors[event.anchor]
            anchor, weight = None, weight + added
            _check_depth(len(stack) + height, line)
        else:
            continue
        if anchor:
            anchors[anchor] = value, weight - before, height
            weight_of_aliases += (weight - before) * aliases.pop(anchor, 0)
        if weight > _HEAVIEST_FILE or weight_of_aliases > _HEAVIEST_FILE:
            raise Unreadable(line, "holds too many values, counting what its aliases repeat")
        parent = stack[-1]
        parent.take(value, line, findings)
        if height >= parent.height:
            parent.height = height + 1
        if len(parent.value) > MOST_TESTS + 1_000:  # DEFAULTS and ALERTS entries are no tests
            raise Unreadable(line, f"has more than {MOST_TESTS:,} entries in one list or mapping")
    written = [document for document in documents if document is not None]
    if len(written) > 1:
        raise Unreadable(documents.lines[1], "a second YAML document starts here; remove the ---")
    return written[0] if written else None


def _scalar(event: Any, line: int) -> str | None:
    text: str = event.value
    if event.tag is not None:
        _check_tag(event, line)
    if "\0" in text:
        raise Unreadable(line, "holds a NUL character, which no command or variable can")
    if event.tag in _TYPED_TAGS or not (event.tag or event.style):
        return None if text in _NULLS else Unquoted(text)
    return text


def _check_tag(event: Any, line: int) -> None:
    if event.tag not in _TAGS:
        raise Unreadable(line, f"unknown tag {quoted(event.tag)}; quote text that starts with !")


def _check_depth(depth: int, line: int) -> None:
    if depth > DEEPEST + 1:
        raise Unreadable(line, f"is nested more than {DEEPEST} levels deep")


def _set(table: Table, key: str, value: Any, line: int, findings: Findings) -> None:
    if key == "<<":
        sources = value if isinstance(value, Items) else [value]
        if not all(isinstance(source, Table) for source in sources):
            raise Unreadable(line, "the merge key << takes a mapping, or a list of them")
        value = [*sources, *table.get(key, ())]
    elif key in table:
        findings.tolerate(line, f"duplicate key {quoted(key)}, first on line {table.lines[key]}")
    table.put(key, value, line)


def _apply_merge_key(table: Table) -> None:
    """Keys take the order that PyYAML gives them, which decides the order of a matrix."""
    sources = [table.without("<<"), *table["<<"]]
    table.clear()
    for source in reversed(sources):
        table.update(source)
        table.lines.update(source.lines)
