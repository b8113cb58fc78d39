"""A job prints its secrets and fails. None of them reaches anything that torchward writes."""

import sys

from tests.support.processes import torchward

ENVIRONMENT = {
    "MYSQL_PWD": "leak-01",
    "SERVICE_AUTH": "bob:leak-in-auth",
    "ALERT_WEBHOOK": "https://example.org/leak-in-hook",
}
JOB = """
import os, sys
print(*sys.argv[1:], *map(os.environ.get, ["MYSQL_PWD", "SERVICE_AUTH", "ALERT_WEBHOOK"]), sep="\\n", file=sys.stderr)
print("Cookie: a=leak; b=leak\\npassword: a leak with spaces\\n", {"pwd": "leak"}, file=sys.stderr)
raise OSError(28, "No space left on device", "postgres://bob:a@leak@db/x?token=leak")
"""
ORDINARY_BUG = """Traceback (most recent call last):
  File "train.py", line 3, in <module>
    connect(password="a leak")
ValueError: bad config {'db_pwd': 'leak'}
"""


def test_the_record_the_page_and_the_notification_hold_no_secret(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    job = [sys.executable, "job.py", "--db-pwd", "leak in option", "--user", "bob:leak-in-user", "--tokenizer", "gpt2"]
    options = ["--record", "out", "--notify", "cat > out/notified"]
    assert "leak-01" in torchward("run", *options, "--", *job, cwd=tmp_path, env=ENVIRONMENT).stderr
    torchward("report", "out", "-o", "out/page.html", cwd=tmp_path)
    written = {path.name: path.read_text() for path in (tmp_path / "out").iterdir()}
    assert written.keys() > {"report.json", "notified", "page.html"}
    assert "--tokenizer gpt2" in written["page.html"]
    for name, text in written.items():
        assert "No space left" in text
        assert "leak" not in text, name


def test_explain_prints_no_secret():
    disk_full = "OSError: [Errno 28] No space left on device: 'sftp://bob:a@leak@host/ckpt/a.pt'\n"
    for log in (disk_full, ORDINARY_BUG):
        for flags in ([], ["--json"], ["--inspect"]):
            output = torchward("explain", *flags, input=log).stdout
            assert "***" in output
            assert "leak" not in output
