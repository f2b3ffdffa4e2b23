"""Results and cases as limits get them."""

import json

from job_wrapper.analysis.limits import Reported
from job_wrapper.formats.findings import find_metrics


def reported(results=None, cases=(), declarations=None):
    files = [] if results is None else [("results.json", json.dumps(results).encode())]
    found = find_metrics(files, (), cases, declarations)
    return Reported(found, cases, results)
