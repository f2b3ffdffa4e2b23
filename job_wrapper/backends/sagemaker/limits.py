"""SageMaker's limits, as botocore's model of it gives them. botocore itself checks only minima."""

import contextlib
import functools
import re
from typing import Any

import botocore.session

from job_wrapper.backends.contract import bad


def check_request(request: dict[str, Any]) -> None:
    _check(request, _request_shape(), "")


@functools.cache
def _request_shape() -> Any:
    model = botocore.session.get_session().get_service_model("sagemaker")
    return model.operation_model("CreateTrainingJob").input_shape


def _check(value: Any, shape: Any, path: str) -> None:
    # Choices go unchecked: the service has instance types that are newer than any SDK.
    size = value if isinstance(value, int) else len(value)
    unit = "" if isinstance(value, int) else " characters" if isinstance(value, str) else " items"
    if size > (most := shape.metadata.get("max", size)):
        raise bad(f"SageMaker takes at most {most}{unit} for {path}, and this test has {size}")
    if size < (least := shape.metadata.get("min", size)):
        raise bad(f"SageMaker needs at least {least}{unit} for {path}, and this test has {size}")
    if isinstance(value, dict):
        for key, item in value.items():
            _check(item, shape.members[key], f"{path}.{key}".lstrip("."))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            _check(item, shape.member, f"{path}[{index}]")
    elif isinstance(value, str) and (pattern := shape.metadata.get("pattern")):
        # The patterns are Java's. These are the classes of a tag's.
        pattern = pattern.replace(r"\p{L}", r"\w").replace(r"\p{N}", r"\d").replace(r"\p{Z}", " ")
        with contextlib.suppress(re.error):
            if not re.fullmatch(pattern, value):
                raise bad(f"SageMaker does not take {value!r} for {path}: it must match {pattern}")
