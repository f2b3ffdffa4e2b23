"""From release_tests.yaml to frozen, validated tests. docs/suite.md is the reference."""

from job_wrapper.suite.compute import ClusterSize, ComputeError, cluster_size, render_compute
from job_wrapper.suite.faults import Fault, SuiteError, SuiteLine
from job_wrapper.suite.loading import Suite, load_suite
from job_wrapper.suite.schema.metrics import Limit
from job_wrapper.suite.schema.test import FREQUENCIES, Test
from job_wrapper.suite.selection import select

__all__ = [
    "FREQUENCIES",
    "ClusterSize",
    "ComputeError",
    "Fault",
    "Limit",
    "Suite",
    "SuiteError",
    "SuiteLine",
    "Test",
    "cluster_size",
    "load_suite",
    "render_compute",
    "select",
]
