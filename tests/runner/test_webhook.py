import http.server
import threading

import pytest

from job_wrapper.runner import webhook


@pytest.mark.parametrize(
    ("answers", "fault"),
    [([204], None), ([429, 200], None), ([302], "it answered 302"), ([404], "it answered 404")],
)
def test_a_webhook_waits_when_asked_to_and_follows_no_redirect(answers, fault):
    agents, left = [], iter(answers)

    class Receiver(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            agents.append(self.headers["User-Agent"].partition("/")[0])
            self.send_response(next(left))
            self.send_header("Retry-After", "1")
            self.send_header("Location", "/elsewhere")
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        told = webhook.post(f"http://127.0.0.1:{server.server_port}/hook\n", "text", 30)
        server.shutdown()
    assert (told, agents) == (fault, ["job-wrapper"] * len(answers))
