import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.support.processes import torchward
from torchward.findings import Finding
from torchward.supervisor.notify import as_message

TOKEN = "sesame"


@pytest.fixture
def server():
    """A local webhook. It keeps each message, and answers with `status`."""
    pytest.importorskip("apprise")

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            hook.messages.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))) | {"to": self.path})
            self.send_response(hook.status)
            self.end_headers()

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as hook:
        hook.messages, hook.status, hook.url = [], 200, f"json://127.0.0.1:{hook.server_port}/{TOKEN}"
        threading.Thread(target=hook.serve_forever, args=(0.05,), daemon=True).start()
        yield hook
        hook.shutdown()


def test_success_is_reported_only_on_request(jobs):
    jobs.run("pass", "--notify", "cat > notified")
    assert not (jobs.folder / "notified").exists()
    jobs.run("pass", "--notify", "cat > notified", "--notify-on", "end")
    document = json.loads((jobs.folder / "notified").read_text())
    assert (document["exit_code"], document["findings"]) == (0, []) and document["command"].endswith("job.py")


def test_a_url_gets_the_finding_and_is_written_nowhere(jobs, server):
    job = f"print('posting to', {server.url!r}, file=sys.stderr)\nopen('/dev/full', 'wb', 0).write(b'x')"
    result = jobs.run(job, "--notify", server.url, env={"no_proxy": "*"})
    (message,) = server.messages
    assert (message["to"], message["type"]) == (f"/{TOKEN}", "failure")
    assert "disk-full" in message["title"] and "No space left on device" in message["message"]
    record = jobs.folder / "record"
    written = [path.read_text() for path in record.iterdir()] + [torchward("report", record).stdout, message["message"]]
    assert not any(TOKEN in text for text in written) and result.stderr.count(TOKEN) == 1  # The job's own line.


def test_a_server_that_refuses_the_message_does_not_change_the_outcome(jobs, server):
    server.status = 403
    environment = {"TORCHWARD_NOTIFY": server.url, "TORCHWARD_NOTIFY_ON": "end", "no_proxy": "*"}
    result = jobs.run("print(os.environ['TORCHWARD_NOTIFY'])", env=environment)
    assert (result.returncode, server.messages[0]["type"]) == (0, "success")
    assert result.stderr == "torchward: a message could not be delivered to the --notify URL\n"
    assert not any(TOKEN in path.read_text() for path in (jobs.folder / "record").iterdir())


@pytest.mark.parametrize("installed", [True, False])
def test_a_url_that_cannot_work_is_refused_before_the_job_starts(jobs, installed):
    pytest.importorskip("apprise")
    (jobs.folder / "apprise.py").write_text("raise ImportError")
    environment = {} if installed else {"PYTHONPATH": jobs.folder}
    result = jobs.run("print('started')", "--notify", f"nowhere://{TOKEN}", env=environment)
    assert (result.returncode, result.stdout) == (125, "") and TOKEN not in result.stderr
    assert ("does not accept" if installed else "pip install apprise") in result.stderr


def test_a_job_that_was_stopped_is_not_said_to_have_failed():
    stop = Finding("preempted", "certain", "error", "The job was stopped from outside.").to_dict()
    message = as_message({"findings": [stop], "exit_code": 143, "command": "train", "step": 7, "loss": 1 / 3})
    assert message["title"] == "torchward: the job was stopped (preempted)" and "loss 0.33333\n" in message["body"]
