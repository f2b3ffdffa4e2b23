import tracemalloc

import pytest

from job_wrapper.suite import SuiteError, load_suite

CLEAN = """\
- name: café
  python: 3.10
  run:
    timeout: 60
    script: |
      true
      false
"""


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("60", '"60"'),
        CLEAN.replace("60", "1m"),
        CLEAN.replace("3.10", '"3.10"'),
        CLEAN.replace("timeout: 60", "<<: [&a {timeout: 60, script: no}, {timeout: 5}, *a]"),
        f"---\n{CLEAN}---\n",
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(load, saved):
    (test,) = load(saved)
    assert (test.name, test.python, test.script) == ("café", "3.10", "true\nfalse\n")
    assert load(CLEAN) == (test,)


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        (CLEAN.encode("cp1252"), 1, "save it as UTF-8"),
        ("- name: a\n\trun: {}", 2, "not tabs"),
        ("- name: a\n  run:\n    script: echo a: b", 3, "quote text"),
        ("- name: {{size}}", 1, "quote a value that starts with {{"),
        ("name: a", 1, "a suite is a list"),
        ("[]\n---\n[]", 3, "second YAML document"),
        ("- !!python/object/apply:os.getcwd []", 1, "unknown tag"),
        ("- &a [*a]", 1, "no anchor"),
        ("- <<: text", 1, "merge key"),
        ('- name: "a\\0"', 1, "NUL"),
        ("- {name: defaults, team: a}", 1, "did you mean `name: DEFAULTS`"),
        ("- {name: DEFAULTS, run: {timeout: 1}}\n- name: a", 2, "'a' has no `run.script`"),
        ("- name: a\n  script: x", 2, "did you mean 'run.script'"),
        ("- name: a\n  run: {scirpt: x}", 2, "did you mean 'script'"),
    ],
)
def test_a_file_that_cannot_be_used_gets_one_message_with_the_cause(faults, text, line, cause):
    (fault,) = faults(text)
    assert fault.startswith(f"{line}: ")
    assert cause in fault


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ("frequency: nighty", "did you mean 'nightly'"),
        ("stable: maybe", "must be true or false"),
        ("timeout: 5", "did you mean 'run.timeout'"),
        ("source: elsewhere", "unknown key 'source'"),
        ('team: "a\\nb"', "must be one line"),
        ("env: {A: [1]}", "must be text"),
        ("expect: {time: 5}", "such as {max: 5}"),
        ("expect: {time: {}}", "needs `min` or `max`"),
        ("expect: {time: {min: 2, max: 1}}", "nothing would pass"),
        ("expect: {rows: {min: 5M}}", "is not a number"),
        ("expect: {read: {time: {mx: 1}}}", "did you mean 'max'"),
        ("cluster: {cloud_id: a, cloud_name: b}", "not both"),
        ("smoke_test: {run: {timeout: soon}}", "not a duration"),
        ("smoke_test: {run: {num_retries: 11}}", "at most 10"),
        ("smoke_test: {run: {case_start: go}}", "needs a group"),
        ("repeated_run: 1001", "at most 1000"),
        ("smoke_test: {name: b}", "cannot hold"),
        ("variations: []", "at least one item"),
        ("variations: [{team: a}]", "needs `__suffix__`"),
        ("matrix: {setup: {a: []}}", "the matrix is empty"),
        ("matrix: {}", "the matrix is empty"),
        ("matrix: {setup: {a: [1, 2]}}", "duplicate name"),
        ("matrix: {setup: {a: [1]}, adjustments: [{with: {b: 1}}]}", "exactly 'a'"),
        ("matrix: {setup: {a: [1]}}, variations: [{__suffix__: a}]", "not both"),
        ("matrix: {setup: {size: [1]}}, team: '{{sise}}'", "did you mean 'size'"),
    ],
)
def test_a_bad_value_is_named(faults, keys, cause):
    (fault,) = faults(f"- {{name: a, run: {{script: x}}, {keys}}}")
    assert cause in fault


def test_every_fault_is_reported_once_however_many_tests_share_it(faults):
    assert faults("""
        - name: DEFAULTS
          frequncy: nightly
        - name: "a{{n}}"
          matrix: {setup: {n: [1, 2, 3]}}
          smoke_test: {frequency: weekly}
          run:
            script: x
            grace: "x{{n}}"
        - name: a2
          run: {script: x}
          run: {script: y}
    """) == [
        "2: unknown key 'frequncy'; did you mean 'frequency'?",
        "8: run.grace: 'x1' is not a duration; write 90, 90s, 30m or 1h30m",
        "9: duplicate name 'a2': first at suite.yaml:3",
        "11: duplicate key 'run', first on line 10",
    ]


def test_what_ray_lets_pass_loads_unless_strict(write):
    path = write("""
        - {name: a, run: {script: first, script: last}}
        - {name: a, run: {script: x}, smoke_test: {cluster: {app_config: stray.yaml}}}
        - {name: b, run: {script: x}, matrix: {setup: {n: []}}}
    """)
    suite = load_suite([path])
    assert [test.script for test in suite.tests] == ["last", "x"]
    assert [fault.line for fault in suite.tolerated] == [1, 2, 3]
    assert "app_config" in suite.warnings[0].message
    with pytest.raises(SuiteError, match="3 faults") as refused:
        load_suite([path], strict=True)
    assert refused.value.faults == suite.tolerated


def doubling(first, step, times):
    return "\n".join([first, *(step.format(last=n, next=n + 1) for n in range(times))])


TOO_MUCH = {
    "larger than 16 MiB": lambda: "#" * (16 << 20) + "\n",
    "nest": lambda: "[" * 500_000,
    "more than 40 levels": lambda: doubling("- &a0 [x]", "- &a{next} [*a{last}]", 60),
    "aliases repeat": lambda: doubling("- &a0 [x]", "- &a{next} [*a{last}, *a{last}]", 35),
    "100,000 entries": lambda: "- {name: a, run: {script: x}}\n" * 100_001,
    "entries in one list": lambda: "[" + "a," * 200_000 + "]",
    "2,000,000 items": lambda: f"- [{'a,' * 1000}]\n" * 8000,
    "100,000 tests": lambda: doubling("- matrix:\n   setup:", "    v{next}: [1, 2]", 60),
    "more than 256 MiB": lambda: doubling(
        "- name: '{{v0}}'\n  matrix:\n   setup:",
        "    v{last}: ['" + "{{{{v{next}}}}}" * 3000 + "']",
        3,
    ),
}


@pytest.mark.timeout(20)
@pytest.mark.parametrize("cause", TOO_MUCH)
def test_endless_work_is_refused(faults, cause):
    (fault,) = faults(TOO_MUCH[cause]())
    assert cause in fault


@pytest.mark.parametrize("entry", ["  - name: a\n", "-\r\n  name: a\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_too_many_entries_are_counted_unparsed_however_they_are_written(faults, entry, encoding):
    assert faults((entry * 100_001).encode(encoding)) == ["0: has more than 100,000 entries"]


def test_too_many_aliases_are_refused_at_their_anchor(faults):
    (fault,) = faults(f"- &long {'x' * 10_000}\n" + "- *long\n" * 10_000)
    assert fault.startswith("1: holds too many values")


def test_defaults_are_not_copied_for_a_suite_that_they_make_too_large(faults):
    variables = ", ".join(f"V{number}: x" for number in range(20_000))
    text = f"- {{name: DEFAULTS, env: {{{variables}}}}}\n" + "- env: {A: b}\n" * 1000
    tracemalloc.start()
    try:
        (fault,) = faults(text)
        assert tracemalloc.get_traced_memory()[1] < 64 << 20
    finally:
        tracemalloc.stop()
    assert "more than 256 MiB" in fault


def test_checking_stops_after_1000_faults_even_within_an_entry(faults):
    found = faults("- name: a\n" + "".join(f"  key{number}: 1\n" for number in range(1500)))
    assert len(found) == 1001
    assert any("too many faults" in fault for fault in found)
