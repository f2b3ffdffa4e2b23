"""Building an image with docker or podman, and pushing it unless the registry has it."""

import contextlib
import os
import platform
import re
import shutil
import signal
import subprocess
import tempfile
import threading
import uuid
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from job_wrapper.backends.contract import Fault, Job, bad_config
from job_wrapper.backends.image_recipe import DOCKER_IGNORE, Recipe, docker_context, read_recipe
from job_wrapper.backends.kit.working_dir import SecretFilter
from job_wrapper.errors import Refusal
from job_wrapper.record.verdict import Code
from job_wrapper.suite.schema.backends import Image

ENGINE_VARIABLE = "JOB_WRAPPER_IMAGE_BUILDER"
_ENGINES = ("docker", "podman")
_PLATFORMS = {"x86_64": "linux/amd64", "aarch64": "linux/arm64", "arm64": "linux/arm64"}
# As podman, docker's old builder and BuildKit announce a step.
_STEP = re.compile(r"(?:\[\d+/\d+\] )?(?:STEP|Step|#\d+ \[[^\]]*?) ?(\d+/\d+)(?::| :|\]) (.*)")
_DOCKER_LAYER = re.compile(r"([0-9a-f]{12}): (Pushed|Layer already exists|Mounted from .*)")
_PODMAN_LAYER = re.compile(r"Copying blob (?:sha256:)?([0-9a-f]{12})")
_DIGEST = re.compile(r'"digest":\s*"(sha256:[0-9a-f]{64})"')
_STOP_SECONDS = 3
_LOOK_UP_SECONDS = 30

# Tests that run side by side often share an image, and one build is enough.
_locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
# podman gives this prefix to an image that is in no registry.
_LOCAL = "localhost/"


@dataclass(frozen=True)
class Login:
    registry: str
    user: str
    password: str = field(repr=False)


def image_name(image: Image, folder: Path) -> str:
    """Return the image's reference, or what its build would be tagged. It only reads files."""
    return image if isinstance(image, str) else read_recipe(image, folder).name


class _EngineError(Exception):
    """docker or podman failed. The message is the end of its output."""


class ImageBuilder:
    """Builds and pushes images. `cancel` may be called from another thread, at any time."""

    def __init__(self) -> None:
        self._cancelled = threading.Event()
        self._process: subprocess.Popen[str] | None = None
        self._engine = ""

    def provide(self, image: Image, job: Job, note: Callable[[str], None]) -> str:
        """Return a reference as it is, or build the image and return it by digest."""
        if isinstance(image, str):
            return image
        return self.publish(read_recipe(image, job.test.folder), job, note)

    def publish(
        self, recipe: Recipe, job: Job, note: Callable[[str], None], logins: Sequence[Login] = ()
    ) -> str:
        """Build and push the image, which gets no secret of this process or of `job`."""
        with self._locked(recipe.name):
            self._engine = self._engine or self._find_engine()
            try:
                for login in logins:
                    self._log_in(login)
                recipe = self._for_todays_base(recipe)
                with contextlib.suppress(_EngineError):
                    reference = self._look_up(recipe)
                    note(f"The image {recipe.name} is unchanged.")
                    return reference
                self._build(recipe, note, SecretFilter(job))
                self._push(recipe, note)
                return self._look_up(recipe)
            except _EngineError as failure:
                raise Fault(f"{recipe.name} was not pushed: {failure}", Code.IMAGE_BUILD) from None

    def digests_of(self, name: str) -> list[str]:
        """What a tag stands for just now, on every platform. Raises Fault or Refusal."""
        timer = _after(_LOOK_UP_SECONDS, self.cancel)
        try:
            self._engine = self._engine or self._find_engine()
            return self._digests(name)
        except _EngineError as failure:
            raise Fault(str(failure).rpartition("\n")[2]) from None
        except Refusal:
            if self._cancelled.is_set():
                raise Fault("the registry did not answer in time") from None
            raise
        finally:
            timer.cancel()

    def cancel(self) -> None:
        self._cancelled.set()
        if process := self._process:
            _signal(process, signal.SIGTERM)
            _after(_STOP_SECONDS, lambda: _signal(process, signal.SIGKILL))

    def _find_engine(self) -> str:
        if chosen := os.environ.get(ENGINE_VARIABLE):
            if chosen not in _ENGINES or not shutil.which(chosen):
                message = f"{ENGINE_VARIABLE} must be docker or podman, and on PATH: {chosen!r}"
                raise Refusal(message, Code.SETUP)
            return chosen
        trouble = "neither is on PATH"
        for engine in filter(shutil.which, _ENGINES):
            try:
                self._run([engine, "version"])  # docker's client is often there without a daemon
                return engine
            except _EngineError as failure:
                trouble = str(failure).rpartition("\n")[2]
        raise Refusal(f"the image needs docker or podman: {trouble}", Code.SETUP)

    def _log_in(self, login: Login) -> None:
        command = [self._engine, "login", f"--username={login.user}", "--password-stdin"]
        with self._locked("login"):  # both engines rewrite one file
            self._run([*command, *self._plain_http(login.registry), login.registry], login.password)

    def _for_todays_base(self, recipe: Recipe) -> Recipe:
        if not (base := recipe.tagged_base):
            return recipe
        try:
            if base.startswith(_LOCAL):
                content = self._run([self._engine, "image", "inspect", "--format={{.Id}}", base])
            else:
                content = " ".join(self._digests(base))
        except _EngineError as failure:
            raise Fault(f"the image {base} was not found: {failure}", Code.IMAGE_BUILD) from None
        return recipe.on_base(content)

    def _look_up(self, recipe: Recipe) -> str:
        return f"{recipe.repository}@{self._digests(recipe.name)[0]}"

    def _digests(self, name: str) -> list[str]:
        """Look a tag up through the engine, which has the user's login. Its own digest is first."""
        if self._engine == "docker":
            insecure = ["--insecure"] if _is_loopback(name) else []
            answer = self._run(["docker", "manifest", "inspect", "-v", *insecure, name])
        else:
            # podman shows a remote digest without a pull only for a member of a list.
            holder = f"localhost/job-wrapper-{uuid.uuid4().hex}"
            add = ["podman", "manifest", "add", "--all", *self._plain_http(name), holder]
            try:
                self._run(["podman", "manifest", "create", holder])
                self._run([*add, f"docker://{name}"])
                answer = self._run(["podman", "manifest", "inspect", holder])
            finally:
                subprocess.run(["podman", "manifest", "rm", holder], capture_output=True)
        if not (digests := _DIGEST.findall(answer)):
            raise _EngineError("the registry gave no digest")
        return digests

    def _build(
        self, recipe: Recipe, note: Callable[[str], None], secret_filter: SecretFilter
    ) -> None:
        def report(line: str) -> None:
            if step := _STEP.match(line):
                note(f"Image step {step[1]}: {step[2][:100]}")

        note(f"Building {recipe.name} with {self._engine}.")
        with tempfile.TemporaryDirectory(prefix="job-wrapper-image-") as scratch:
            dockerfile, context = Path(scratch, "Dockerfile"), recipe.context or Path(scratch)
            dockerfile.write_text(recipe.dockerfile, encoding="utf-8")
            if secret_filter.finds_secret_in(
                "\n".join([recipe.dockerfile, *recipe.arguments.values()])
            ):
                raise bad_config(
                    "the Dockerfile or a build argument has a secret, which the image would keep"
                )
            if recipe.context:
                context = _without_secrets(context, Path(scratch, "context"), secret_filter)
            for notice in secret_filter.notices:
                note(f"In the image's context, {notice}")
            options = [f"--file={dockerfile}", f"--tag={recipe.name}", "--force-rm"]
            options += [f"--build-arg={name}={value}" for name, value in recipe.arguments.items()]
            # Given a platform, podman asks a registry even for a base that it has.
            if recipe.platform != _PLATFORMS.get(platform.machine()):
                options.append(f"--platform={recipe.platform}")
            if (base := recipe.tagged_base) and not base.startswith(_LOCAL):
                pull = "--pull-always" if self._engine == "podman" else "--pull"
                options += [pull, *self._plain_http(base)]
            if self._engine == "podman":
                ignored = (
                    context / DOCKER_IGNORE if (context / DOCKER_IGNORE).is_file() else os.devnull
                )
                options += ["--format=docker", f"--ignorefile={ignored}"]
            try:
                self._run([self._engine, "build", *options, str(context.absolute())], watch=report)
            except _EngineError as failure:
                raise Refusal(f"the image did not build:\n{failure}", Code.IMAGE_BUILD) from None

    def _push(self, recipe: Recipe, note: Callable[[str], None]) -> None:
        seen = set()

        def report(line: str) -> None:
            layer = _DOCKER_LAYER.match(line) or _PODMAN_LAYER.match(line)
            if layer and layer[1] not in seen:
                seen.add(layer[1])
                state = layer[2].lower() if layer.lastindex == 2 else "copying"
                note(f"Layer {layer[1]}: {state.removeprefix('layer ')}")

        self._run([self._engine, "push", *self._plain_http(recipe.name), recipe.name], watch=report)

    def _plain_http(self, name: str) -> list[str]:
        """Let podman use HTTP for a registry on this machine, as docker does by itself."""
        return ["--tls-verify=false"] if self._engine == "podman" and _is_loopback(name) else []

    def _run(
        self, command: list[str], given: str = "", watch: Callable[[str], None] | None = None
    ) -> str:
        """Return the output: only its end, if `watch` has seen each line."""
        self._stop_if_cancelled()
        lines: deque[str] = deque(maxlen=15 if watch else None)
        with subprocess.Popen(
            command,
            # An attestation turns the image into an index, which some platforms cannot run.
            env={**os.environ, "BUILDX_NO_DEFAULT_ATTESTATIONS": "1", "BUILDKIT_PROGRESS": "plain"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,
        ) as process:
            assert process.stdin
            assert process.stdout
            self._process = process
            if self._cancelled.is_set():
                self.cancel()
            with contextlib.suppress(BrokenPipeError), process.stdin:
                process.stdin.write(given)
            for line in process.stdout:
                lines.append(line)
                if watch:
                    watch(line.strip())
        self._stop_if_cancelled()
        if process.returncode:
            raise _EngineError("".join(lines).strip())
        return "".join(lines)

    @contextlib.contextmanager
    def _locked(self, name: str) -> Iterator[None]:
        lock = _locks[name]
        while not lock.acquire(timeout=0.1):
            self._stop_if_cancelled()
        try:
            yield
        finally:
            lock.release()

    def _stop_if_cancelled(self) -> None:
        if self._cancelled.is_set():
            raise Refusal("the image's build was cancelled", Code.IMAGE_BUILD)


def _without_secrets(context: Path, copy: Path, secret_filter: SecretFilter) -> Path:
    """The context itself if it has no secret, and otherwise a copy that has none."""
    try:
        entries = dict(docker_context(context))
        files = {n: path for n, path in entries.items() if path.is_file() and not path.is_symlink()}
        if (clean := secret_filter.apply(files)) == files:
            return context
        copy.mkdir()
        for name, path in entries.items():
            if name in clean or path.is_symlink():
                (copy / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(clean.get(name, path), copy / name, follow_symlinks=False)
            elif path.is_dir() and not secret_filter.finds_secret_in(name):
                (copy / name).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise bad_config(f"cannot copy {error.filename} for the image: {error.strerror}") from None
    return copy


def _is_loopback(name: str) -> bool:
    return bool(re.match(r"(localhost|127(\.\d+){3})(:\d+)?(/|$)", name))


def _after(seconds: float, action: Callable[[], None]) -> threading.Timer:
    timer = threading.Timer(seconds, action)
    timer.daemon = True
    timer.start()
    return timer


def _signal(process: subprocess.Popen[str], number: int) -> None:
    if process.returncode is None:
        with contextlib.suppress(OSError):
            os.killpg(process.pid, number)
