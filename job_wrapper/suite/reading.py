"""Reading files, and parsing YAML into mappings and lists that know their lines.

Scalars stay as written, and the key that takes one decides its type, so `python: 3.10` is not
3.1 and `script: true` is a command. The tree is built here from the parser's events because
PyYAML's composer recurses in C, where deep nesting ends the process.
"""

import contextlib
import io
import json
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from job_wrapper.suite.faults import Findings, Unreadable, quoted

LOADER: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
LARGEST_FILE = 16 << 20
MOST_TESTS = 100_000
_MOST_LEVELS = 40
# A value's weight is about the work of copying it: its characters, and this much for each node.
NODE_WEIGHT = 16
_HEAVIEST_FILE = 4 * LARGEST_FILE

_ALIAS = re.compile(r"\*(?<=[\s\[,]\*)([\w-]+)(?=[\s\],}])")
_NULLS = {"", "~", "null", "Null", "NULL"}
_CORE = "tag:yaml.org,2002:"
_TYPED_TAGS = {f"{_CORE}{name}" for name in ("int", "float", "bool", "null")}
_TAGS = {None, "!", f"{_CORE}str", f"{_CORE}map", f"{_CORE}seq", *_TYPED_TAGS}

Location = Sequence[str | int]  # the keys and indexes that lead to a value


class Unquoted(str):
    """Text that YAML itself might have read as a number, a date or a boolean."""

    __slots__ = ()


class YamlMap(dict[str, Any]):
    __slots__ = ("line", "lines")

    def __init__(self, line: int = 0) -> None:
        self.line = line
        self.lines: dict[str, int] = {}

    def put(self, key: str, value: Any, line: int) -> None:
        self[key], self.lines[key] = value, line

    def without(self, *keys: str) -> "YamlMap":
        copy = YamlMap(self.line)
        copy.update(self)
        copy.lines.update(self.lines)
        for key in keys:
            copy.pop(key, None)
        return copy


class YamlList(list[Any]):
    __slots__ = ("line", "lines")

    def __init__(self, line: int = 0) -> None:
        self.line = line
        self.lines: list[int] = []

    def add(self, value: Any, line: int) -> None:
        self.append(value)
        self.lines.append(line)


def as_python_prints(value: Any) -> str:
    """Return the text that Ray makes of a scalar: `yes` becomes True, and `1.10` becomes 1.1."""
    if isinstance(value, Unquoted):
        loader = yaml.SafeLoader("")
        tag = loader.resolve(yaml.ScalarNode, value, (True, False))  # type: ignore[no-untyped-call]
        with contextlib.suppress(yaml.YAMLError, ValueError):
            return str(loader.construct_object(yaml.ScalarNode(tag, value)))
    return str(value)


def to_plain(value: Any, convert: Callable[[str], Any]) -> Any:
    """Return plain JSON values, with `convert` deciding the type of each unquoted scalar."""
    if isinstance(value, dict):
        return {str(key): to_plain(item, convert) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain(item, convert) for item in value]
    if isinstance(value, Unquoted):
        return convert(str(value))
    return value


def read_bytes(path: Path, most: int = LARGEST_FILE) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(most + 1)
    except OSError as error:
        raise Unreadable(0, f"cannot be read: {error.strerror}") from None
    if len(data) > most:
        raise Unreadable(0, f"is larger than {most >> 20} MiB")
    return data


def decode(data: bytes, errors: str = "strict") -> str:
    return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), errors).read()


def read_text(path: Path, most: int = LARGEST_FILE) -> str:
    try:
        return decode(data := read_bytes(path, most))
    except UnicodeDecodeError as error:
        line = _line_at(data, error.start)
        raise Unreadable(0, f"is not text; save it as UTF-8 (line {line})") from None


def read_yaml(data: bytes, findings: Findings) -> Any:
    text = decode(data, "replace")  # the parser reports a bad byte
    try:
        return _build(LOADER(data), Counter(_ALIAS.findall(text)), findings)
    except yaml.MarkedYAMLError as error:
        raise _syntax_fault(error, text) from None
    except yaml.reader.ReaderError as error:
        line = _line_at(data, error.position)
        raise Unreadable(line, f"is not text ({error.reason}); save it as UTF-8") from None


def _line_at(data: bytes, position: int) -> int:
    return data.count(b"\n", 0, position) + 1


def _syntax_fault(error: yaml.MarkedYAMLError, text: str) -> Unreadable:
    # The parser's own message quotes the line, which may hold a secret.
    line = error.problem_mark.line + 1 if error.problem_mark else 0
    message = f"is not valid YAML: {error.problem}"
    if error.context and error.context_mark:
        message += f" ({error.context} from line {error.context_mark.line + 1})"
    written = "".join(text.split("\n")[line - 1 : line])
    if "\t" in written:
        message += "; indent with spaces, not tabs"
    elif "\xa0" in text:
        message += "; the file has no-break spaces, which do not count as spaces"
    elif "{{" in written or "*" in written or written.count(": ") > 1:
        message += "; quote text that starts with {{ or *, or that holds a colon and a space"
    return Unreadable(line, message)


@dataclass(slots=True)
class _OpenNode:
    """A mapping or list whose end has not come yet."""

    value: YamlMap | YamlList
    anchor: str | None
    weight_before: int
    height: int = 1
    key: str | None = None
    key_line: int = 0

    def take(self, value: Any, line: int, findings: Findings) -> None:
        if isinstance(self.value, YamlList):
            self.value.add(value, line)
        elif self.key is not None:
            _set(self.value, self.key, value, self.key_line, findings)
            self.key = None
        elif isinstance(value, YamlMap | YamlList):
            raise Unreadable(line, "a key must be text; quote a value that starts with {{")
        else:
            self.key, self.key_line = "null" if value is None else str(value), line


def _build(parser: Any, aliases: Counter[str], findings: Findings) -> Any:
    """`aliases` counts each anchor's uses, so that too many are refused before they are read."""
    documents = YamlList()
    stack = [_OpenNode(documents, None, 0)]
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
            opened = YamlMap(line) if kind is yaml.MappingStartEvent else YamlList(line)
            stack.append(_OpenNode(opened, event.anchor, weight))
            weight += NODE_WEIGHT
            _check_depth(len(stack), line)
            continue
        elif kind is yaml.MappingEndEvent or kind is yaml.SequenceEndEvent:
            done = stack.pop()
            value, anchor, before, height = done.value, done.anchor, done.weight_before, done.height
            line = value.line
            if isinstance(value, YamlMap) and "<<" in value:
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
    if depth > _MOST_LEVELS + 1:
        raise Unreadable(line, f"is nested more than {_MOST_LEVELS} levels deep")


def _set(table: YamlMap, key: str, value: Any, line: int, findings: Findings) -> None:
    if key == "<<":
        sources = value if isinstance(value, YamlList) else [value]
        if not all(isinstance(source, YamlMap) for source in sources):
            raise Unreadable(line, "the merge key << takes a mapping, or a list of them")
        value = [*sources, *table.get(key, ())]
    elif key in table:
        findings.tolerate(line, f"duplicate key {quoted(key)}, first on line {table.lines[key]}")
    table.put(key, value, line)


def _apply_merge_key(table: YamlMap) -> None:
    """Apply `<<`. Keys take the order that PyYAML gives them, which a matrix follows."""
    sources = [table.without("<<"), *table["<<"]]
    table.clear()
    for source in reversed(sources):
        table.update(source)
        table.lines.update(source.lines)
