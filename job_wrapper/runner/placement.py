"""Giving a test its image, and refusing one that would not run on what it asks for.

The image goes into the test's own section for its back end. So back ends know nothing of --image,
and the record of a run has all that `rerun` needs to use the same one.
"""

import functools
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from job_wrapper.errors import Refusal
from job_wrapper.record.context import Origin
from job_wrapper.record.verdict import Code
from job_wrapper.runner.definitions import masker_for
from job_wrapper.runner.request import RunRequest
from job_wrapper.runner.stages.requests import backend_of
from job_wrapper.suite import Test, byod
from job_wrapper.suite.compute import compute_file
from job_wrapper.suite.schema.backends import SECTIONS, Image, ImageBuild
from job_wrapper.suite.schema.variables import pairs
from job_wrapper.suite.stage_tests import triggered_test
from job_wrapper.wrapper.checkout import with_checkout

# With this for --image, a test runs on whatever its back end has.
NO_IMAGE = "none"
_MOST_SHOWN = 10
_OR_NO_IMAGE = f"or give `--image {NO_IMAGE}` to run it on whatever is there"


def ready(request: RunRequest) -> RunRequest:
    """Return the request with its image, or raise Refusal if the test must not start."""
    [commit] = commits_of([request])
    check(request := with_image(request, commit))
    return request


def all_ready(requests: Sequence[RunRequest]) -> list[RunRequest]:
    """Make every request `ready`, or raise one Refusal, so that none starts unless all can."""
    given, refused = [], []
    for request, commit in zip(requests, commits_of(requests), strict=True):
        try:
            given.append(with_image(request, commit))
            check(given[-1])
        except Refusal as refusal:
            line = masker_for(request.test).mask_text(f"{request.test.name}: {refusal}")
            refused.append(Refusal(line, refusal.exit_code))
    if not refused:
        return given
    lines = [*map(str, refused[:_MOST_SHOWN])]
    if refused[_MOST_SHOWN:]:
        lines.append(f"and {len(refused) - _MOST_SHOWN} more, which --dry-run lists")
    raise Refusal("\n  ".join(["no test was started:", *lines]), refused[0].exit_code)


def commits_of(requests: Sequence[RunRequest]) -> list[str | None]:
    """The commit for each request's templates. git is asked once for each suite's folder."""
    in_folder = functools.cache(_commit_in)
    return [
        in_folder(each.test.source.file.parent)
        if each.settings.image or each.settings.image_repository
        else None
        for each in requests
    ]


def with_image(request: RunRequest, commit: str | None) -> RunRequest:
    """Give the test its image, and those that it triggers theirs."""
    test, settings = request.test, request.settings
    backends = sorted(SECTIONS.keys() & _backends(request))
    if settings.image and (backends or settings.image == NO_IMAGE):
        test = test.model_copy(update={"image": byod.fill_template(settings.image, test, commit)})
        if not test.image:
            raise Refusal("the image's template comes out empty", Code.COMMAND_LINE)
    repository = settings.image_repository and byod.fill_template(
        settings.image_repository, test, commit
    )
    for name in backends if test.image != NO_IMAGE else ():
        if image := _image(test, name, repository, is_new=bool(settings.image)):
            section = getattr(test, name) or SECTIONS[name].model_validate({})
            test = test.model_copy(update={name: section.model_copy(update={"image": image})})
    for name in _triggers(test):
        child = with_image(RunRequest(triggered_test(test, name), settings), commit).test
        test = _with_child(test, name, child)
    return replace(request, test=test)


def _commit_in(folder: Path) -> str | None:
    """The commit that the run's record will name."""
    origin = with_checkout(Origin(), str(folder), os.environ)
    return origin.git_commit or (origin.ci.commit if origin.ci else None)


def check(request: RunRequest) -> None:
    """Raise Refusal if the test could pass without proving what it claims."""
    test = request.test
    if problem := test.alert_problem or next(_misplacements(request), None):
        raise Refusal(problem, Code.CONFIGURATION)
    for name in _triggers(test):
        try:
            check(RunRequest(triggered_test(test, name), request.settings))
        except Refusal as refusal:
            raise Refusal(f"it triggers {name}: {refusal}", refusal.exit_code) from None


def _image(test: Test, backend: str, repository: str | None, *, is_new: bool) -> Image | None:
    own = test.image_on(backend)
    if isinstance(own, ImageBuild) and own.layer and not is_new:
        return own  # This is a rerun, and its layer may differ from today's.
    layer = byod.layer_of(test, masker_for(test)) if test.cluster else None
    if isinstance(own, ImageBuild) and own.file:
        build = own.model_dump() | {"dockerfile": own.file, "base": test.image or own.base}
    elif base := test.image or (own.base if isinstance(own, ImageBuild) else own):
        build = {"base": base, "repository": getattr(own, "repository", None)}
    else:
        return None
    if not (layer or test.image):
        return own
    try:
        image = ImageBuild.model_validate(
            build | {"layer": layer, "repository": repository or build["repository"]}
        )
    except ValidationError as error:
        cause = error.errors()[0]["msg"].removeprefix("Value error, ")
        hint = "; a template's names go in double braces, as in {{ type }}" * ("{" in cause)
        raise Refusal(f"the image cannot be used: {cause}{hint}", Code.COMMAND_LINE) from None
    return image if layer or image.dockerfile else image.base


def _with_child(test: Test, name: str, child: Test) -> Test:
    """Note the images of a triggered test, and of those that it triggers in turn."""
    assert test.triggered
    definitions = {key: each.definition for key, each in (child.triggered or {}).items()}
    chosen: dict[str, Any] = {
        key: value for key, value in child.definition().items() if key in ("image", *SECTIONS)
    }
    whole = test.triggered[name].definition
    definitions[name] = whole | (
        {"smoke_test": whole["smoke_test"] | chosen} if child.is_smoke else chosen
    )
    triggered = {
        key: each.model_copy(update={"definition": definitions[key]})
        for key, each in test.triggered.items()
    }
    return test.model_copy(update={"triggered": triggered})


def _triggers(test: Test) -> list[str]:
    return [stage.trigger for stage in test.stages or () if stage.trigger]


def _backends(request: RunRequest) -> set[str]:
    if not (stages := request.test.stages):
        return {request.backend}
    return {backend_of(request, stage) for stage in stages if not stage.trigger}


def _misplacements(request: RunRequest) -> Iterator[str]:
    test, template = request.test, request.settings.image
    # A stress check or a service is not the workload, and may well run beside the runner.
    chosen = [stage.backend for stage in test.stages if stage.script] if test.stages else [None]
    asked_for = {request.settings.backend or each or test.backend for each in chosen}
    keys = ["cluster.cluster_compute"] if compute_file(test) else byod.keys_for_an_image(test)
    if None in asked_for and keys:
        yield (
            f"it has `{keys[0]}`, which this machine would ignore; give a --backend, "
            "or `--backend local` to run it here all the same"
        )
    if test.image == NO_IMAGE:
        return
    # A test that names its own back end may share a command with others that need an image.
    is_overruled = request.settings.backend or None in asked_for
    if template and chosen and is_overruled and not SECTIONS.keys() & _backends(request):
        yield f"the {request.backend} back end cannot run --image; only {', '.join(SECTIONS)} can"
    for backend in sorted(filter(None, asked_for - {"local"})):
        check_on = _lacks_its_image if backend in SECTIONS else _needs_an_image
        yield from check_on(test, backend)
    if template and byod.byod_of(test).python_depset and "python_depset" not in template:
        yield (
            "its `cluster.byod.python_depset` is not installed for it; build an image that has "
            "it, and name that image with {{ python_depset }} in --image"
        )


def _lacks_its_image(test: Test, backend: str) -> Iterator[str]:
    image = test.image_on(backend)
    keys = ["cluster.byod"] if test.cluster and test.cluster.byod else byod.keys_for_an_image(test)
    if keys and not image:
        way_out = f", {_OR_NO_IMAGE}" if backend == "anyscale" else ""
        yield f"it has `{keys[0]}` and no image; give --image or set `{backend}.image`{way_out}"
    if isinstance(image, ImageBuild) and byod.MISSING_SCRIPT in (image.layer or "").splitlines():
        yield byod.missing_script(test)


def _needs_an_image(test: Test, backend: str) -> Iterator[str]:
    """The back end's machines are up already, with an image that we cannot choose."""
    # Ray's daemons read the settings in lower case, and only as they start.
    variables = pairs(byod.byod_of(test).runtime_env or {})
    at_start = [name for name in variables if re.match("RAY_[a-z]", name)]
    recorded = [test.image] if test.image and not test.stages else []
    if wanted := [*byod.keys_for_an_image(test), *at_start, *recorded]:
        yield (
            f"it asks for `{wanted[0]}`, and the {backend} back end cannot choose an image; "
            f"use another back end, {_OR_NO_IMAGE}"
        )
