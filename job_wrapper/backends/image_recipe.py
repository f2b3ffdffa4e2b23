"""What an image is built from, and the tag that follows from that. Nothing here runs an engine."""

import hashlib
import json
import os
import posixpath
import re
import stat
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from job_wrapper.backends.contract import bad_config
from job_wrapper.masking.secrets import find_secrets
from job_wrapper.record.files import digest_of
from job_wrapper.suite.schema.backends import ImageBuild
from job_wrapper.suite.schema.variables import resolve

DOCKER_IGNORE = ".dockerignore"

_REFERENCE = re.compile(r"(?P<repository>.+?)(:(?P<tag>[^:/@]+))?(@(?P<digest>.+))?")
_BASE_ARGUMENT = "BASE_IMAGE"
_FROM = re.compile(r"^[ \t]*FROM\s+(?:--\S+\s+)*(\S+)", re.IGNORECASE | re.MULTILINE)
_READS_CONTEXT = re.compile(r"^[ \t]*(COPY|ADD)\b|--mount=", re.IGNORECASE | re.MULTILINE)
_WILDCARDS = {"**/": "(.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}


@dataclass(frozen=True)
class Recipe:
    dockerfile: str
    context: Path | None  # None if the Dockerfile reads no files
    arguments: dict[str, str]
    platform: str
    repository: str
    tag: str
    # The base of a test's layer, if it is named by a tag. Such a tag may move, as `nightly` does.
    tagged_base: str | None = None

    @property
    def name(self) -> str:
        return f"{self.repository}:{self.tag}"

    @property
    def bases(self) -> list[str]:
        given = [self.arguments[_BASE_ARGUMENT]] if _BASE_ARGUMENT in self.arguments else []
        return [*given, *_FROM.findall(self.dockerfile)]

    def on_base(self, content: str) -> "Recipe":
        """Put the base's content into the tag, or a layer on yesterday's base would be reused."""
        return replace(self, tag=f"{self.tag}-{_hash(content)[:12]}")


def read_recipe(build: ImageBuild, folder: Path) -> Recipe:
    if not build.file:
        return _layer_alone(build)
    if not build.repository:
        raise bad_config("`image.repository` is missing: a built image has to be pushed somewhere")
    path = folder / build.file
    context = folder / build.context if build.context else path.parent
    try:
        text = path.read_text(encoding="utf-8-sig")
        text, arguments = _with_base(text, build.base, path)
        arguments |= _arguments_of(build)
        if not context.is_dir():
            raise bad_config(f"the image's context {context} is not a folder")
        used = context if _READS_CONTEXT.search(text) else None
        files = sorted(_fingerprints(used)) if used else []
    except OSError as error:
        raise bad_config(f"cannot read {error.filename} for the image: {error.strerror}") from None
    except UnicodeDecodeError:
        raise bad_config(f"{path} is not text; save it as UTF-8") from None
    text += f"\n{build.layer}\n" if build.layer else ""
    tag = _hash(json.dumps([text, arguments, build.platform, files], sort_keys=True))[:32]
    return Recipe(text, used, arguments, build.platform, build.repository, tag)


def _layer_alone(build: ImageBuild) -> Recipe:
    """As in Ray, the image goes beside its base, under a tag that begins with the base's."""
    if not (base := _REFERENCE.fullmatch(build.base or "")):
        raise bad_config("`image.base` is missing")
    text = f"FROM {build.base}\n{build.layer}\n"
    tag = f"{(base['tag'] or 'byod')[:100]}-{_hash(text + build.platform)[:12]}"
    repository, tagged = build.repository or base["repository"], not base["digest"]
    return Recipe(text, None, {}, build.platform, repository, tag, build.base if tagged else None)


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _with_base(text: str, base: str | None, path: Path) -> tuple[str, dict[str, str]]:
    if not _FROM.search(text):
        if not base:
            raise bad_config(f"{path} has no FROM line; add one, or set `image.base`")
        return f"FROM {base}\n{text}", {}
    if base and not re.search(rf"^[ \t]*(?i:ARG)\s+{_BASE_ARGUMENT}\b", text, re.MULTILINE):
        raise bad_config(
            f"{path} would not use `image.base`; take out its FROM line, or begin it with "
            f"`ARG {_BASE_ARGUMENT}` and `FROM ${_BASE_ARGUMENT}`"
        )
    return text, {_BASE_ARGUMENT: base} if base else {}


def _arguments_of(build: ImageBuild) -> dict[str, str]:
    arguments = resolve(build.build_args or {}, os.environ)
    for name, value in arguments.items():
        if find_secrets({name: value}, (), ()):
            raise bad_config(f"the build argument {name} is a secret, and the image would keep it")
    return arguments


def _fingerprints(context: Path) -> Iterator[tuple[str, bool, str]]:
    for relative, path in docker_context(context):
        mode = path.lstat().st_mode
        # Other permissions vary with the umask of whoever checked the files out.
        yield relative, bool(mode & stat.S_IXUSR), _content_of(path, mode)


def _content_of(path: Path, mode: int) -> str:
    if not stat.S_ISREG(mode):
        return f"link to {os.readlink(path)}" if stat.S_ISLNK(mode) else ""
    return digest_of(path)


def docker_context(context: Path) -> Iterator[tuple[str, Path]]:
    """The files, links and folders that the build can see, each folder before what is in it."""
    rules = _docker_rules(context / DOCKER_IGNORE)
    has_exceptions = any(keeps for _, keeps in rules)
    for parent, folders, files in os.walk(context):
        for name in [*folders, *files]:
            path = Path(parent, name)
            relative = path.relative_to(context).as_posix()
            if next((keeps for rule, keeps in reversed(rules) if rule.fullmatch(relative)), True):
                yield relative, path
            elif name in folders and not has_exceptions:
                folders.remove(name)


def _docker_rules(path: Path) -> list[tuple[re.Pattern[str], bool]]:
    """Read a .dockerignore. Unlike git's, each of its patterns starts at the top of the context."""
    text = path.read_text("utf-8-sig", "surrogateescape") if path.is_file() else ""
    rules = []
    for line in text.splitlines():
        if line.startswith("#") or not (pattern := line.strip().removeprefix("!").strip()):
            continue
        pieces = re.findall(r"\*\*/|\*\*|\[[^\]]+\]|\\?.", posixpath.normpath(pattern).lstrip("/"))
        expression = "".join(
            _WILDCARDS.get(piece) or (piece if len(piece) > 2 else re.escape(piece[-1]))
            for piece in pieces
        )
        try:
            rules.append((re.compile(f"{expression}(/.*)?"), line.strip().startswith("!")))
        except re.error:
            raise bad_config(f"{path}: {pattern!r} is not a pattern") from None
    return rules
