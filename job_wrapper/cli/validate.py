"""job-wrapper validate"""

import json
import os
import sys
from collections.abc import Sequence

from job_wrapper.cli.arguments import Parser
from job_wrapper.cli.selection import add_suite_flag, suite_files
from job_wrapper.masking.masker import Masker
from job_wrapper.suite import Fault, SuiteError
from job_wrapper.suite.faults import BAD_SELECTION, BAD_SUITE, place
from job_wrapper.suite.schema.json_schema import suite_schema
from job_wrapper.suite.validation import validate
from job_wrapper.units import counted


def main(arguments: list[str]) -> int:
    examples = "validate --suite nightly.yaml", "validate --schema > suite.schema.json"
    parser = Parser("validate", *examples, usage_code=BAD_SELECTION)
    add_suite_flag(parser)
    parser.add_argument("--schema", action="store_true", help="print the JSON Schema of a suite")
    parser.add_json_flag()
    options = parser.parse_args(arguments)
    if options.schema:
        print(json.dumps(suite_schema(), indent=None if options.json else 1))
        return 0

    try:
        suite = validate(suite_files(options), os.environ)
    except SuiteError as error:
        _report("warning", error.warnings, options.json)
        _report("error", error.faults, options.json)
        if not options.json:
            print(f"Not valid: {counted(len(error.faults), 'fault')}.")
        return BAD_SUITE
    _report("warning", suite.warnings, options.json)
    if not options.json:
        tests, warnings = len(suite.tests), len(suite.warnings)
        print(f"Valid: {counted(tests, 'test')}, {counted(warnings, 'warning')}.")
    return 0


def _report(severity: str, faults: Sequence[Fault], as_json: bool) -> None:
    masker = Masker.for_environment()
    for fault in faults:
        message = masker.mask_text(fault.message)
        if as_json:
            where = {"file": place(fault.file), "line": fault.line or None}
            print(json.dumps({"severity": severity, **where, "message": message}))
        else:
            label = "warning: " if severity == "warning" else ""
            print(f"{place(fault.file, fault.line)}: {label}{message}", file=sys.stderr)
