"""The overview, a test's page and the comparison in Chromium, for a project with a clone."""

import json
import subprocess
import time

import httpx
import pytest
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select

from job_wrapper.history import Index, find_run
from job_wrapper.history.baselines import accept
from job_wrapper.history.waivers import waive
from support.machine import wait_for
from support.shell import Shell

pytestmark = pytest.mark.xdist_group("dashboard")

TIMES = "\N{MULTIPLICATION SIGN}"
NIGHTS = 30
TAGGED, UNTESTED, SUSPECT, NEWEST = 25, 26, 27, NIGHTS - 1
FIRST_DAY = int(time.time() - 1_700_000_000) // 86400 - NEWEST
SUITE = """
- {name: reads, team: data, frequency: nightly, run: {script: 'true'}}
- {name: writes, team: core, frequency: nightly, run: {script: 'true'}}
- {name: known, team: core, frequency: nightly, run: {script: 'true'}}
- {name: shaky, team: core, frequency: nightly, stable: false, run: {script: 'true'}}
"""
ADDED = "- {name: added, team: data, run: {script: 'true'}}\n"


def numbers_of_reads(night):
    numbers = {
        "latency": 100 + night % 2 + 100 * (night >= SUSPECT),
        "throughput": 900 + night % 3 - 600 * (night >= SUSPECT),
        "load_time": 20 + 20 * (8 <= night < 11),  # mended
        "index_time": 10 + 20 * (night >= 15),  # accepted
        "rows": 5,
    }
    return numbers | ({"scan_time": 7 + night % 2 / 10} if night < NEWEST else {})


def commit_in(folder):
    git = ["git", "-C", folder, "-c", "user.name=A", "-c", "user.email=a@example.com"]
    for words in (["init", "-b", "main"], ["add", "."], ["commit", "--allow-empty", "-m", "night"]):
        subprocess.run([*git, *words], check=True, capture_output=True)
    return subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()


def context_of(commit, branch="main", **more):
    known = {"git_commit": commit, "branch": branch, "cpu": {"model": "usual"}}
    return {"test": {"definition": {"team": "core"}}, "backend": {"name": "local"}} | known | more


@pytest.fixture(scope="module")
def project(tmp_path_factory, write_run):
    shell = Shell(tmp_path_factory.mktemp("project"))
    home, shell.commits, shell.reads = shell.home, [], []
    for night in range(NIGHTS):
        (shell.dir / "release_tests.yaml").write_text(SUITE + ADDED * (night == NEWEST))
        shell.commits.append(commit := commit_in(shell.dir))
        day, context = FIRST_DAY + night, context_of(commit)
        numbers = numbers_of_reads(night)
        shell.reads.append(write_run(home, "reads", day, context=context, results=numbers))
        if night != UNTESTED:
            outcome = "failed" if night > SUSPECT else "success"
            write_run(home, "writes", day, outcome, context=context, results={"write_time": 3})
        if night >= TAGGED:
            write_run(home, "known", day, "failed", context=context)
    subprocess.run(["git", "tag", "v1.0", shell.commits[TAGGED]], cwd=shell.dir, check=True)
    write_run(home, "shaky", FIRST_DAY, context=context_of(shell.commits[0]))
    write_run(home, "retired", FIRST_DAY, "failed", context=context_of(shell.commits[0]))
    on_a_branch = context_of(shell.commits[UNTESTED], "feature")
    write_run(home, "writes", FIRST_DAY + NEWEST - 0.5, "failed", context=on_a_branch)
    paired = {"base": shell.commits[TAGGED], "head": commit}
    context = context_of(commit, purpose="ab")
    shell.ab = write_run(home, "reads", FIRST_DAY + NEWEST - 0.4, context=context, paired=paired)
    write_run(home, "reads", FIRST_DAY + NEWEST - 0.3, context=context)  # one of its trials
    for label, seconds in (("2.9.0", 10), ("2.10.0", 30)):
        (file := shell.root / "imported.json").write_text(json.dumps({"time": seconds}))
        assert shell("ingest", "--label", label, file).code == 0
    (index := Index(home)).refresh()
    accept(index, find_run(index, shell.reads[17]), "index_time", "a better index", None)
    waive(index, "known", "the disk moves on Friday", 86400, None, None)
    yield shell
    assert not shell.close()


@pytest.fixture(scope="module")
def url(project, start_server):
    server = start_server(project, env={"JOB_WRAPPER_SERVE_TOKEN": start_server.token})
    yield server.url
    server.stop()


@pytest.fixture(scope="module")
def report(project):
    assert project("report", "--output", project.root / "report.html").code == 0
    return (project.root / "report.html").as_uri()


@pytest.fixture(params=["url", "report"])
def front_page(request):
    return request.getfixturevalue(request.param)


def data_of(browser, selector):
    script = "return [...document.querySelectorAll(arguments[0])]"
    return browser.run(
        f"{script}.filter(e => e.checkVisibility()).map(e => ({{...e.dataset}}))", selector
    )


def answer_on(browser):
    """The answer, its commit, its counts, and each counted test's status and effect."""
    [head] = wait_for(lambda: data_of(browser, "#answer:not([data-under-way])"))
    counts = dict(text.split()[::-1] for text in browser.texts("[data-count]"))
    counts = {word: int(count) for word, count in counts.items() if int(count) and word != "stale"}
    rows = data_of(browser, "tr[data-effect]:not([data-effect=''])")
    return (
        head["answer"],
        head["commit"] or None,
        counts,
        {r["key"]: (r["status"], r["effect"]) for r in rows},
    )


def answer_of(finished):
    *tests, last = finished.objects
    counts = {word: count for word, count in last["counts"].items() if count}
    return (
        last["answer"],
        last["commit"],
        counts,
        {t["name"]: (t["status"], t["effect"]) for t in tests},
    )


def choose(browser, name, value):
    Select(browser.driver.find_element(By.NAME, name)).select_by_value(value)


def test_the_headline_is_the_answer_of_release(browser, front_page, project):
    browser.open(front_page)

    assert answer_on(browser) == answer_of(project("release", "--json"))
    assert browser.texts("h1") == [f"Blocked: {project.commits[-1][:10]} on main"]
    assert browser.texts("[data-group=uncounted] .name a") == ["retired", "imported"]


def test_a_script_gets_the_headlines_answer(url, project):
    def get(path):
        return httpx.get(url + path, trust_env=False, timeout=30)

    *tests, last = project("release", project.commits[-1], "--branch=main", "--json").objects

    answer = get("/api/release").json()

    for told, printed in zip(answer.pop("tests"), tests, strict=True):
        # The server cannot know which commit its reader has checked out.
        assert told.pop("commands").keys() == printed.pop("commands").keys()
        assert (told.pop("next") or "").endswith(printed.pop("next") or "")
        assert told == printed
    assert answer == last
    assert get("/api/release?ref=v1.0").json()["answer"] == "ready"
    blocking = get("/api/tests?group=blocking").json()["tests"]
    assert [test["name"] for test in blocking] == ["reads", "writes"]
    assert get("/api/test?name=retired").json()["group"] == "doubtful"
    assert {
        'job_wrapper_release{answer="blocked"} 1.0',
        'job_wrapper_release{answer="ready"} 0.0',
        'job_wrapper_test_blocking{team="core",test="retired"} 0.0',
    } <= set(get("/metrics").text.splitlines())


@pytest.mark.parametrize(
    ("night", "branch", "readiness"),
    [
        (TAGGED, "", "ready"),
        (SUSPECT, "", "incomplete"),
        (UNTESTED, "feature", "blocked"),
        (3, "", "incomplete"),
        (None, "", "incomplete"),
    ],
)
def test_so_it_is_for_a_chosen_branch_and_version(browser, url, project, night, branch, readiness):
    ref = "2.9.0" if night is None else project.commits[night]
    browser.open(url)
    if branch:
        choose(browser, "branch", branch)
        browser.wait_for("h1", f"on {branch}")
    choose(browser, "ref", ref)
    wait_for(lambda: f"ref={ref}" in browser.driver.current_url)

    shown = answer_on(browser)

    assert shown == answer_of(project("release", ref, "--branch", branch or "main", "--json"))
    assert shown[0] == readiness


def test_after_back_the_list_names_the_version_that_is_shown(browser, url, project):
    browser.open(url)
    choose(browser, "ref", project.commits[TAGGED])
    browser.wait_for("[data-answer=ready]")
    browser.wait_for("h1", "Ready")

    browser.driver.back()

    browser.wait_for("[data-answer=blocked]")
    wait_for(lambda: browser.run("return document.querySelector('[name=ref]').value") == "")


def test_regressions_come_largest_first_and_words_are_explained(browser, front_page):
    browser.open(front_page)
    answer_on(browser)

    assert browser.texts("#regressions .metric") == ["throughput", "latency"]
    badges = {
        name: browser.texts(f"tr[data-key={name}] .badge") for name in ("known", "shaky", "added")
    }
    assert badges == {
        "known": ["failed", "waived", "jailed"],
        "shaky": ["missing", "unstable", "stale"],
        "added": ["missing"],
    }
    assert "the disk moves on Friday" in browser.texts("tr[data-key=known]")[0]
    explained = set(browser.texts("[data-group=excused] .glossary dt"))
    assert {"Jailed:", "Unstable:", "Waived:", "Stale:"} <= explained


def test_narrowing_the_lists_leaves_the_answer_as_it_is(browser, url):
    browser.open(url)
    browser.enter("[type=search]", "DATA")
    wait_for(lambda: browser.texts(".tests .name a") == ["reads", "added"])
    browser.click("a", "Show all")
    browser.click("[data-count=stale]")
    wait_for(lambda: browser.texts(".tests .name a") == ["shaky"])
    assert answer_on(browser)[0] == "blocked"


def test_the_controls_stand_beside_what_they_act_on(browser, url, project):
    browser.open(url)
    answer_on(browser)

    found = [
        (e["action"], json.loads(e["request"])) for e in data_of(browser, "main [data-action]")
    ]

    assert {(action, each["test"], each.get("metric")) for action, each in found} == {
        ("waive", "reads", None),
        ("waive", "writes", None),
        ("end-waiver", "known", None),
        ("accept", "reads", "latency"),
        ("accept", "reads", "throughput"),
    }
    assert {each["run_id"] for action, each in found if action == "accept"} == {project.reads[-1]}


def test_each_dialog_keeps_the_reason_that_was_typed(browser, url):
    def reason_for(metric):
        browser.click(f"tr[data-key*={metric}] [data-action=accept]")
        return browser.run("return document.querySelector('#ask [name=reason]').value")

    browser.open(url)
    assert reason_for("latency") == ""
    browser.type("#ask [name=reason]", "checksums")
    browser.update()
    browser.type("#ask [name=reason]", f" are on{Keys.ESCAPE}")

    assert reason_for("throughput") == ""
    browser.click("#ask button", "Back")
    assert reason_for("latency") == "checksums are on"


def test_a_passed_run_is_not_green_if_it_has_regressed(browser, url, project):
    for night, tone in ((TAGGED, "good"), (SUSPECT, "doubt"), (NEWEST, "bad")):
        browser.open(f"{url}/runs/{project.reads[night]}")
        assert browser.texts(f".banner.{tone} .row .badge") == ["passed"]


def open_reads(browser, front_page):
    browser.open(front_page)
    browser.click(".tests a", "reads")
    browser.wait_for("h1", "reads")


def test_a_tests_metrics_come_worst_first_with_constants_folded_away(browser, front_page):
    open_reads(browser, front_page)

    names = browser.texts(".metrics .name")
    assert names[:3] == ["throughput", "latency", "scan_time"]
    assert browser.texts(".metrics .number:not(th)")[3:8] == [
        *("100", "201", f"2.01{TIMES} worse"),
        *("last 7", "not recorded"),
    ]
    assert len(data_of(browser, ".sparkline")) == len(names) == 5
    assert browser.texts("figcaption strong") == names
    browser.click("[data-constants] summary")
    assert browser.texts("[data-constants] dt") == ["rows", "workload_time_taken"]
    assert browser.texts("[data-past-steps] .badge") == ["accepted", "mended"]
    assert "a better index" in browser.texts("[data-past-steps] tr")[1]
    assert len(data_of(browser, ".chart .band")) == 5
    marks = [
        len(data_of(browser, f"path.mark.{kind}")) for kind in ("regressed", "ended", "accepted")
    ]
    assert marks == [2, 2, 1]


def test_charts_are_read_out_together_by_pointer_and_by_keyboard(browser, front_page, project):
    open_reads(browser, front_page)
    charts = browser.driver.find_elements(By.CSS_SELECTOR, "[data-charts] .chart")
    chart = next(each for each in charts if each.is_displayed())
    browser.run("arguments[0].scrollIntoView({block: 'center'})", chart)

    def read_out():
        return [text.split(": ")[1] for text in browser.texts("output")[1:3]]

    ActionChains(browser.driver).move_to_element_with_offset(
        chart, -chart.size["width"] // 2 + 5, 0
    ).perform()
    assert read_out() == ["100", "7"]
    assert browser.texts("output")[0].startswith(project.commits[0][:7])

    browser.run("arguments[0].focus()", chart)
    ActionChains(browser.driver).send_keys(Keys.END).perform()
    assert read_out() == ["201, baseline 100, regressed", "not recorded"]
    ActionChains(browser.driver).send_keys(*[Keys.LEFT] * (NEWEST - TAGGED)).perform()
    assert all(text.startswith("v1.0") for text in browser.texts("output"))
    ActionChains(browser.driver).send_keys(Keys.END, Keys.LEFT, Keys.ENTER).perform()
    browser.wait_for("dd", project.reads[-2])


def test_a_range_is_chosen_and_a_click_opens_the_run(browser, url, project):
    browser.open(f"{url}/test?name=reads")
    browser.click(".ranges a", "Last 20")
    browser.wait_for("h2", "20 builds of 30")
    chart = browser.driver.find_element(By.CSS_SELECTOR, "[data-charts] .chart")

    ActionChains(browser.driver).move_to_element_with_offset(
        chart, -chart.size["width"] // 2 + 5, 0
    ).click().perform()

    wait_for(lambda: browser.driver.current_url.endswith(project.reads[10]))


def test_the_whole_suite_is_compared_with_the_last_tag(browser, front_page, project):
    browser.open(front_page)
    browser.click("#answer a", "Compare with")
    browser.wait_for("h1", "v1.0")

    outcomes = {each["key"]: each["outcome"] for each in data_of(browser, "[data-outcome]")}
    assert list(outcomes.items())[:3] == [
        ("reads", "worse"),
        ("writes", "worse"),
        ("known", "not compared"),
    ]
    assert outcomes["shaky"] == "not recorded"
    [reads] = [
        t
        for t in project("release", "--since", "v1.0", "--json").objects
        if t.get("name") == "reads"
    ]
    beyond_noise = {each["metric"] for each in reads["since"]["metrics"]}
    assert (
        set(browser.texts("[data-key=reads] td.name"))
        == beyond_noise
        == {"latency", "throughput", "scan_time"}
    )
    browser.click("[data-key=reads] summary")
    assert "rows" in browser.texts("[data-key=reads] td.name")


def test_any_two_runs_or_versions_are_picked_from_a_list(browser, url, project):
    browser.open(f"{url}/runs/{project.reads[-1]}")
    browser.click("a", "Compare with another")
    browser.wait_for("button", "Compare")
    choose(browser, "before", project.reads[9])
    browser.click("button", "Compare")
    browser.wait_for(".change", f"2.00{TIMES} better")
    assert browser.texts(".differences .doubt") == ["not recorded"]

    choose(browser, "before", "2.9.0")
    choose(browser, "after", "2.10.0")
    choose(browser, "test", "imported")
    browser.click("button", "Compare")

    browser.wait_for("h1", "2.9.0 → 2.10.0")
    assert browser.texts(".change.bad") == [f"3.00{TIMES} worse"]
    assert "commit, machine" in browser.texts("[data-unrecorded]")[0]


def test_a_new_version_does_not_change_what_was_picked(browser, shell, serve, write_run):
    for day in range(3):
        write_run(shell.home, "reads", day)
    server = serve()
    browser.open(server.url)
    browser.click("header a", "Compare")
    browser.wait_for("h1", "c1 → c2")
    choose(browser, "before", "c0")

    write_run(shell.home, "reads", 3)
    server.wait_for_page("/compare", "c2 → c3")
    browser.update()

    picked = "return [...document.querySelectorAll('select')].map(each => each.value)"
    assert (browser.texts("h1"), browser.run(picked)) == (["c2 → c3"], ["c0", "c3", ""])


@pytest.mark.parametrize("path", ["/", "/test?name=reads", "/compare"])
def test_the_result_of_ab_can_be_found_and_its_trials_are_not_listed(browser, url, project, path):
    browser.open(url + path)
    links = "return [...document.querySelectorAll('[data-ab-results] a')].map(each => each.href)"
    assert set(browser.run(links)) == {f"{url}/runs/{project.ab}"}


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_pages_follow_the_colour_scheme_and_fit_a_phone(browser, url, project, scheme):
    browser.emulate(scheme, 390, 800)
    for path in ("/", "/test?name=reads", "/compare", f"/runs/{project.reads[-1]}"):
        browser.open(url + path)
        red = "return +getComputedStyle(document.body)[arguments[0]].match(/\\d+/)[0]"
        contrast = browser.run(red, "backgroundColor") - browser.run(red, "color")
        assert contrast > 150 if scheme == "light" else contrast < -150
        assert browser.run("return document.documentElement.scrollWidth") <= 390
    browser.open(url)
    edges = (
        "return [...document.querySelectorAll(arguments[0])].map(e => e.getBoundingClientRect())"
    )
    boxes = browser.run(edges, "[data-key=writes] :is(.strip a, .why p)")
    assert len(boxes) > 20
    assert all(0 < box["left"] < box["right"] < 390 for box in boxes)


@pytest.mark.parametrize(
    ("has", "days_ago", "readiness"),
    [
        ("clone", 0, "ready"),
        ("suite", 0, "ready"),
        ("clone that is behind", 0, "ready"),
        ("clone that is ahead", 400, "incomplete"),
        ("suite", 400, "incomplete"),
        ("nothing", 0, "incomplete"),
        ("clone", None, "incomplete"),
    ],
)
def test_nothing_is_ready_that_is_not_proven(browser, shell, write_run, has, days_ago, readiness):
    if has != "nothing":
        (shell.dir / "release_tests.yaml").write_text(ADDED)
    commit = commit_in(shell.dir) if "clone" in has else "a" * 40
    commit = "b" * 40 if "behind" in has else commit
    if days_ago is not None:
        write_run(shell.home, "added", FIRST_DAY + NEWEST - days_ago, context=context_of(commit))
    commit = commit_in(shell.dir) if "ahead" in has else commit
    assert shell("report").code == 0

    browser.open((shell.dir / "report.html").as_uri())

    assert answer_on(browser)[:2] == (readiness, commit)


def test_nothing_is_green_once_the_server_is_gone(browser, shell, serve, write_run):
    (shell.dir / "release_tests.yaml").write_text(ADDED)
    write_run(shell.home, "added", FIRST_DAY + NEWEST, context=context_of("a" * 40))
    server = serve()
    browser.open(server.url)
    colours = "return [...document.querySelectorAll('h1 .toned, footer')]"
    colours += ".map(each => getComputedStyle(each).color)"
    assert answer_on(browser)[0] == "ready"
    green, grey = browser.run(colours)

    server.process.terminate()
    server.process.finish()
    browser.update()

    assert green != grey
    assert browser.run(colours) == [grey, grey]
    browser.open("about:blank")
    assert all("ERR_" in complaint for complaint in browser.complaints())
