import contextlib
import json
import os
import re
import time

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families
from selenium import webdriver
from selenium.common import WebDriverException
from selenium.webdriver.common.by import By

from job_wrapper.record.summary import Outcome, Summary, timestamp
from job_wrapper.record.verdict import Verdict
from support.machine import require_program, wait_for
from support.shell import Shell

HOSTILE = "=1+1 <img src=x onerror=\"document.title='hit'\"> ../{{7*7}}'&#?%41"
SUITE = """
- name: quick
  team: core
  run: {script: 'echo "ran ${JOB_WRAPPER_SERVE_TOKEN-without a token}"', timeout: 60}
  smoke_test: {}
- name: "--help; touch injected *"
  run: {script: 'true', timeout: 60}
- name: "slow{{n}}"
  matrix: {setup: {n: [1, 2, 3, 4, 5]}}
  run: {script: 'touch started{{n}}; while echo working; do sleep 0.05; done', timeout: 100}
"""


class Server(httpx.Client):
    """`job-wrapper serve` on a free port, and a client of it."""

    token = "a-token-made-up-for-tests"

    def __init__(self, shell, *arguments, **options):
        self.process = process = shell.start("serve", "--port", 0, *arguments, **options)
        wait_for(lambda: process.so_far().stdout or process.poll() is not None)
        announced = re.search(r"http://\S+", process.so_far().stdout)
        assert announced, process.so_far().stderr
        self.url = announced[0]
        super().__init__(base_url=self.url, trust_env=False, timeout=30)

    def read(self, path, **query):
        response = self.get(path, params=query)
        assert response.status_code == 200, response.text
        return response.json()

    def gauge(self, name, **labels):
        families = text_string_to_metric_families(self.get("/metrics").text)
        (family,) = (each for each in families if each.name == f"job_wrapper_{name}")
        return next(sample.value for sample in family.samples if sample.labels == labels)

    def act(self, action, **request):
        headers = {"Authorization": f"Bearer {self.token}"}
        return self.post(f"/api/{action}", json=request, headers=headers)

    def wait_for_run(self, name, status):
        return wait_for(lambda: self.read("/api/runs", name=name, status=status)["runs"])[0]

    def wait_for_page(self, path, text):
        return wait_for(lambda: text in (page := self.get(path).text) and page)

    def stop(self):
        self.close()
        self.process.terminate()
        assert "Traceback" not in self.process.finish().stderr


@pytest.fixture(scope="session")
def start_server():
    """For a fixture that outlives one test."""
    return Server


@pytest.fixture
def serve(shell):
    servers = []

    def serve(*arguments, **options):
        servers.append(Server(shell, *arguments, **options))
        return servers[-1]

    yield serve
    for server in servers:
        server.stop()
    wait_for(lambda: not shell.processes())


@pytest.fixture
def operator(shell, serve):
    """A server with a token and a suite."""
    (shell.dir / "release_tests.yaml").write_text(SUITE)
    return serve(env={"JOB_WRAPPER_SERVE_TOKEN": Server.token})


def write_run(home, name, day, outcome="success", *, team=None, stable=True, **documents):
    started = 1_700_000_000 + day * 86400
    run_id = time.strftime("%Y%m%d-%H%M%S-", time.gmtime(started)) + re.sub(r"\W", "", name)[:12]
    summary = Summary(run_id, name, timestamp(started), outcome=Outcome(outcome))
    summary.reason, summary.workload_time_taken = f"{name} ended with {outcome}.", 5
    folder = home / "runs" / run_id
    folder.mkdir(parents=True)
    definition = {"team": team, "stable": stable}
    documents.setdefault("context", {"test": {"definition": definition}, "git_commit": f"c{day}"})
    if isinstance(context := documents["context"], dict) and "test" in context and summary.outcome:
        documents.setdefault("verdict", Verdict.of_outcome(summary, False).as_json())
    (folder / "log.txt").write_text(documents.pop("log", ""))
    for stem, document in documents.items():
        (folder / f"{stem}.json").write_text(json.dumps(document))
    (folder / "output.json").write_text(summary.to_json())
    return run_id


@pytest.fixture(name="write_run", scope="session")
def _write_run():
    return write_run


@pytest.fixture(scope="session")
def history(tmp_path_factory):
    """A shell whose state folder has tests of every standing."""
    shell = Shell(tmp_path_factory.mktemp("history"))
    home = shell.home
    for day in range(12):
        latency = (100 if day < 10 else 200) + day % 2
        write_run(home, "slower", day, team="data", results={"latency": latency, "rows": 5})
        write_run(home, "steady", day, team="core", results={"latency": 50 + day % 2})
    write_run(home, "shaky", 0, "failed", team="core", stable=False)
    write_run(home, "unlucky", 0, team="core")
    write_run(home, "unlucky", 1, "lost", team="core")

    def case(name, state, **metrics):
        return {"name": name, "state": state, "metrics": metrics, "elapsed_seconds": 3}

    cases = [case("read", "finished", time=10), case("write", "finished", time=2)]
    good = write_run(home, "broken", 0, team="core", cases=cases)
    samples = [{"metric": {}, "values": [[1000 + n, str(n << 20)] for n in range(50)]}]
    lines = "".join(f"step {n}\n" for n in range(1000))
    shell.broken = write_run(
        home,
        "broken",
        1,
        "timeout",
        team="core",
        cases=[case("read", "finished", time=45.5), case("write", "interrupted")],
        stages=[{"name": "convert", "kind": "script", "state": "reused", "reused_from": good}],
        metrics={"workload_cpu_utilization": samples, "workload_resident_memory": samples},
        log=f'the Needle\n{lines}Traceback (most recent call last):\n  File "x"\nOSError: gone\n',
    )
    for day in range(2):
        shell.hostile = write_run(
            home,
            HOSTILE,
            day,
            "failed" if day else "success",
            context={
                "command": f"{HOSTILE}\ud800",
                "ci": {"url": "javascript:document.title='hit'"},
                "test": {"definition": {"team": HOSTILE}},
            },
            results={HOSTILE: 1},
            cases=[case(HOSTILE, HOSTILE, **{HOSTILE: HOSTILE})],
            stages=[dict.fromkeys(("name", "kind", "state", "run_id", "reason"), HOSTILE)],
            log=f"</span></div>{HOSTILE}\n",
        )
    shell.hostile_name = HOSTILE
    yield shell
    assert not shell.close()


@pytest.fixture(scope="session")
def site(history):
    """A read-only server of that history."""
    server = Server(history, "--allow-host", "Tests.Example")
    yield server
    server.stop()


@contextlib.contextmanager
def _chromium():
    options = webdriver.ChromeOptions()
    options.binary_location = require_program("chromium")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync disable-dev-shm-usage window-size=1200,900"
    for flag in (*flags.split(), *["no-sandbox"] * (os.geteuid() == 0)):
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    options.set_capability("goog:loggingPrefs", {"browser": "WARNING"})
    # Given a driver, Selenium does not go and download one.
    service = webdriver.ChromeService(require_program("chromedriver"))
    with webdriver.Chrome(options, service) as driver:
        yield driver


@pytest.fixture(scope="session")
def chromium():
    with _chromium() as driver:
        yield driver


@pytest.fixture
def new_browser():
    """For a test in a network namespace, which the shared browser cannot reach."""

    @contextlib.contextmanager
    def start():
        with _chromium() as driver:
            yield Browser(driver)

    return start


class Browser:
    def __init__(self, driver):
        self.driver = driver
        self.open, self.run = driver.get, driver.execute_script

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])]"
        script += ".filter(each => each.checkVisibility()).map(each => each.innerText.trim())"
        return self.run(script, selector)

    def wait_for(self, selector, text=""):
        self._retry(lambda: any(text in each for each in self.texts(selector)))

    def click(self, selector, text=""):
        def attempt():
            found = self.driver.find_elements(By.CSS_SELECTOR, selector)
            shown = (each for each in found if text in each.text and each.is_displayed())
            return any(each.click() is None for each in shown)

        self._retry(attempt)

    def wait_until_gone(self, selector):
        self._retry(lambda: not self.texts(selector))

    def type(self, selector, text):
        self.driver.find_element(By.CSS_SELECTOR, selector).send_keys(text)

    def enter(self, selector, text):
        self.type(selector, f"{text}\n")

    def update(self):
        """Bring the page up to date in place, as its timer would."""
        self.driver.execute_async_script(
            "import('/static/live.js').then(live => live.refresh()).then(arguments[0])"
        )

    def emulate(self, scheme="light", width=1200, height=900):
        """Holds until the test ends."""
        send = self.driver.execute_cdp_cmd
        feature = {"name": "prefers-color-scheme", "value": scheme}
        send("Emulation.setEmulatedMedia", {"features": [feature]})
        screen = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        send("Emulation.setDeviceMetricsOverride", screen)

    def complaints(self):
        return [entry["message"] for entry in self.driver.get_log("browser")]

    def _retry(self, attempt):
        """A page may be loading, or updating itself."""

        def guarded():
            try:
                return attempt()
            except WebDriverException:
                return False

        wait_for(guarded)


@pytest.fixture
def browser(chromium, request):
    if "serve" in request.fixturenames:
        request.getfixturevalue("serve")  # A page must be closed before its server is stopped.
    browser = Browser(chromium)
    browser.emulate()
    browser.complaints()
    yield browser
    complaints = browser.complaints()
    browser.open("about:blank")
    # Whatever the content security policy blocks, such as another host, is a complaint.
    assert not complaints
