"""Where each stage runs, the request that it becomes, and rendering them all before any runs."""

import os
import shlex
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from job_wrapper.backends import Fault
from job_wrapper.backends.local import LocalBackend
from job_wrapper.backends.services import Deployment, find_host
from job_wrapper.errors import Refusal
from job_wrapper.record.context import Origin, Purpose
from job_wrapper.record.home import new_run_id
from job_wrapper.record.verdict import Code
from job_wrapper.runner.request import RunRequest
from job_wrapper.stress.bodies import read_bodies
from job_wrapper.suite.schema.stage import Stage
from job_wrapper.suite.schema.variables import pairs
from job_wrapper.suite.stage_tests import given, stage_test, triggered_test

# Linux takes 128 KiB in one argument, and the wrapper puts a few words before a command.
_LONGEST_COMMAND = 127 << 10


@dataclass
class Upstream:
    """What the stages so far pass on to later ones. `parent` is the id of the staged run."""

    parent: str
    outputs: list[str] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)
    urls: dict[str, str] = field(default_factory=dict)

    def add_service(self, stage: Stage, url: str) -> None:
        self.urls[stage.name] = url
        self.variables |= {"SERVICE_URL": url, stage.url_variable: url}


def backend_of(request: RunRequest, stage: Stage) -> str:
    """Return the name of the stage's back end, or of its service's host."""
    chosen, service = request.settings.backend, stage.service
    if stage.trigger:
        return chosen or triggered_test(request.test, stage.trigger).backend or "local"
    if stage.script:
        return chosen or stage.backend or request.backend
    if not service or (chosen == "local" and service.script):
        return "local"
    is_on_kubernetes = service.kubernetes_keys or request.backend == "kubernetes"
    return service.backend or ("kubernetes" if is_on_kubernetes else "local")


def address_of(request: RunRequest, backend_name: str) -> str | None:
    """There is one --address, and it is that of the first remote back end that the test uses."""
    names = [request.backend, *(backend_of(request, stage) for stage in request.test.stages or ())]
    first_remote = next((each for each in names if each != "local"), backend_name)
    return request.settings.address if backend_name == first_remote else None


def stage_request(request: RunRequest, stage: Stage, upstream: Upstream) -> RunRequest:
    test = given(stage_test(request.test, stage), upstream.variables, upstream.outputs)
    if stage.stress:
        if not (url := stage.stress.url or upstream.urls.get(stage.stress.service or "")):
            message = f"the service {stage.stress.service} has no URL; give it a `url`"
            raise Refusal(message, Code.CONFIGURATION)
        script = shlex.join([*_our_command(), "stress", *stage.stress.arguments(url)])
        if sys.platform == "linux" and len(os.fsencode(script)) >= _LONGEST_COMMAND:
            message = "its `body` is too long for a command line; put it in a `bodies` file"
            raise Refusal(message, Code.CONFIGURATION)
        test = test.model_copy(update={"run": test.run.model_copy(update={"script": script})})
    backend_name = backend_of(request, stage)
    settings = replace(
        request.settings, backend=backend_name, address=address_of(request, backend_name)
    )
    return RunRequest(test, settings, parent=upstream.parent, stage=stage.name)


def script_requests(request: RunRequest) -> list[RunRequest]:
    """Return the request of each script stage, without what earlier stages will pass on to it."""
    scripts = (stage for stage in request.test.stages or () if stage.script)
    return [stage_request(request, stage, Upstream(new_run_id())) for stage in scripts]


def triggered_request(request: RunRequest, stage: Stage, upstream: Upstream) -> RunRequest:
    assert stage.trigger
    # A test that was itself triggered passes on the URLs that it got.
    ours = pairs(request.test.run.env or {}).items()
    urls = {name: url for name, url in ours if url and name.startswith("SERVICE_URL")}
    child = triggered_test(request.test, stage.trigger)
    test = given(child, urls | upstream.variables, upstream.outputs)
    settings = replace(request.settings, address=address_of(request, backend_of(request, stage)))
    return RunRequest(test, settings, triggered_by=upstream.parent)


def deployment_of(request: RunRequest, stage: Stage) -> Deployment:
    """`request` is the one that `stage_request` made for this service stage."""
    assert stage.service
    settings = request.settings
    origin = Origin(
        purpose=Purpose(settings.purpose),
        invocation=settings.invocation,
        parent=request.parent,
        stage=request.stage,
    )
    job = request.job(LocalBackend(None), new_run_id(), origin)
    return Deployment(stage.name, stage.service, job)


def _our_command() -> list[str]:
    """With -m, Python imports from the test's folder, which may hold a queue.py."""
    program = Path(sys.executable).with_name("job-wrapper")
    return [str(program)] if os.access(program, os.X_OK) else [sys.executable, "-m", "job_wrapper"]


def render_request(request: RunRequest, earlier: Sequence[Stage] = ()) -> dict[str, Any]:
    """Return what a test, staged or not, would send. Raises Refusal or Fault, and sends nothing.

    `earlier` are the stages that will have run by then, in the tests that trigger it.
    """
    if request.test.stages:
        return {"stages": list(_render_stages(request, [*earlier]))}
    backend = request.new_backend()
    return backend.render(request.job(backend, new_run_id(), request.origin()))


def _render_stages(request: RunRequest, earlier: list[Stage]) -> Iterator[dict[str, Any]]:
    if not os.path.isdir(folder := request.test.folder):
        raise Refusal(f"the working_dir {folder} does not exist", Code.CONFIGURATION)
    upstream = Upstream(new_run_id())
    for stage in request.test.stages or ():
        try:
            rendered = _render_stage(request, stage, upstream, earlier)
        except Refusal as refusal:
            raise Refusal(f"stage {stage.name}: {refusal}", refusal.exit_code) from None
        except Fault as fault:
            raise Fault(f"stage {stage.name}: {fault}", fault.code) from None
        backend_name = backend_of(request, stage)
        yield {"name": stage.name, "kind": stage.kind, "backend": backend_name, "request": rendered}
        earlier.append(stage)
        if stage.service:
            upstream.add_service(stage, f"http://{stage.name}.invalid")


def _render_stage(
    request: RunRequest, stage: Stage, upstream: Upstream, earlier: list[Stage]
) -> dict[str, Any] | None:
    if stage.trigger:
        return render_request(triggered_request(request, stage, upstream), earlier)
    own = stage_request(request, stage, upstream)
    if stage.stress and (bodies := stage.stress.bodies):
        _check_bodies(request, bodies, earlier)
    if not stage.service:
        return render_request(own)
    host = find_host(own.backend)(own.settings.address)
    if (manifest := stage.service.manifest) and _is_an_output(manifest, earlier):
        return None
    return host.render(deployment_of(own, stage))


def _check_bodies(request: RunRequest, name: str, earlier: list[Stage]) -> None:
    if _is_an_output(name, earlier) or any(name in (stage.script or "") for stage in earlier):
        return
    try:
        read_bodies(request.test.folder / name)
    except Refusal as refusal:
        hint = ". If an earlier stage makes it, list it in that stage's `outputs`" * bool(earlier)
        raise Refusal(f"{refusal}{hint}", Code.CONFIGURATION) from None


def _is_an_output(path: str, earlier: list[Stage]) -> bool:
    outputs = (each for stage in earlier for each in stage.outputs or ())
    return any(f"{os.path.normpath(path)}/".startswith(f"{each}/") for each in outputs)
