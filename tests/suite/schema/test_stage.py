import pytest

from job_wrapper.suite import Test, load_suite
from job_wrapper.suite.stage_tests import stage_test, triggered_test

SERVICE = "{name: deploy, service: {script: x}}"


def staged(*stages):
    return "- name: a\n  stages:\n" + "".join(f"    - {stage}\n" for stage in stages)


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("- name: a\n  stages: []", 2, "must not be empty"),
        ("- name: a\n  stages: {name: s}", 2, "must be a list"),
        (staged("build"), 3, "must be a mapping"),
        (staged("{script: x}"), 3, "`stages.name` is missing"),
        (staged("{nme: s, script: x}"), 3, "did you mean 'name'"),
        (staged("{name: s}"), 3, "needs one of `script`"),
        (staged("{name: s, script: x, trigger: a}"), 3, "has `script` and `trigger`"),
        (staged("{name: s.t, script: x}"), 3, "letters, digits"),
        (staged("{name: a-b, script: x}", "{name: A_b, script: x}"), 4, "is named like"),
        (staged("{name: s, script: x, output: m}"), 3, "did you mean 'outputs'"),
        (staged("{name: s, script: x, ready: /}"), 3, "did you mean 'stages.service.ready'"),
        (staged("{name: s, script: x, outputs: [../m]}"), 3, "inside working_dir"),
        (staged("{name: s, script: x, outputs: [.]}"), 3, "inside working_dir"),
        (staged("{name: s, script: x, outputs: ['*.bin']}"), 3, "cannot be a pattern"),
        (staged("{name: s, service: {script: x}, cache: true}"), 3, "nothing in a service stage"),
        (staged("{name: s, service: {script: x}, timeout: 5}"), 3, "service.ready_timeout"),
        (staged("{name: s, service: {script: x, ready: health}}"), 3, "such as /health"),
        (staged("{name: s, service: {script: x, keep: inf}}"), 3, "must be finite"),
        (staged("{name: s, service: {ready: /}}"), 3, "needs `script`, `image` or `manifest`"),
        (staged(SERVICE, "{name: s, stress: {service: deplyo}}"), 4, "did you mean 'deploy'"),
        (staged("{name: s, stress: {service: deploy}}", SERVICE), 3, "no earlier stage"),
        (staged("{name: s, trigger: a}"), 3, "cycle: 'a' -> 'a'"),
        (staged("{name: s, trigger: scorer}"), 3, "no test 'scorer'"),
        (staged("{name: s, trigger: b}") + "- {name: b}", 4, "has no `run.script`"),
        (staged("{name: s, script: x}") + "  run: {script: y}", 4, "not both"),
        (staged(SERVICE) + "  smoke_test: {stages: [deploy]}", 4, "must be a mapping"),
        (staged(SERVICE) + "  smoke_test: {stages: deploy}", 4, "must be a list"),
        (staged(SERVICE) + "  smoke_test: {stages: [{name: s, trigger: [a]}]}", 4, "must be text"),
        (staged("{name: s, script: x}") + "  outputs: [m]", 4, "it belongs in a stage"),
        (
            staged(SERVICE, "{name: s, trigger: b, wait: no}") + "- {name: b, run: {script: x}}",
            4,
            "give that service a `keep`",
        ),
    ],
)
def test_one_mistake_is_one_fault_at_its_line(faults, text, line, cause):
    (fault,) = faults(text)
    assert fault.startswith(f"{line}: ")
    assert cause in fault


def test_a_cycle_is_found_through_other_tests_and_smoke_forms(faults):
    found = faults("""
        - {name: a, stages: [{name: s, trigger: b}]}
        - {name: b, stages: [{name: s, script: x}], smoke_test: {stages: [{name: s, trigger: a}]}}
    """)
    assert found[0] == "1: the triggers form a cycle: 'a' -> 'b' -> 'a'"


def test_stages_inherit_from_run_and_a_definition_gives_the_test_back(load):
    (test,) = load("""
        - {name: DEFAULTS, run: {timeout: 10m, env: [A=1, B=1], prepare: setup}}
        - name: a
          stages:
            - {name: one, script: x, env: {B: 2}}
            - {name: two, script: y, timeout: 5}
            - {name: load, stress: {url: "http://127.0.0.1:1", duration: 1h}}
    """)
    one, two, stress = (stage_test(test, stage) for stage in test.stages)
    assert (one.name, one.script, one.variables({})) == ("a/one", "x", {"A": "1", "B": "2"})
    assert [each.run.timeout for each in (one, two, stress)] == [600, 5, 4200]
    assert (one.run.prepare, stress.run.prepare, stress.limits["failed"].max) == ("setup", None, 0)
    assert "script" not in test.definition()["run"]
    assert Test.from_definition(test.definition(), test.source.file) == test


def test_a_triggered_test_of_another_file_moves_with_the_suite(write, tmp_path):
    first = write("- {name: a, stages: [{name: s, trigger: b}], smoke_test: {}}")
    second = write("- {name: b, stages: [{name: s, trigger: c}]}", "sub/b.yaml")
    third = write("- {name: c, run: {script: x}, smoke_test: {}}", "other/c.yaml")
    test = load_suite([first, second, third]).tests[0]
    moved = Test.from_definition(test.definition(), tmp_path / "moved/suite.yaml")
    assert triggered_test(triggered_test(moved, "b"), "c").folder == tmp_path / "moved/other"
    assert triggered_test(test.smoke(), "c").script == "x --smoke-test"
