import json

from tests.support.processes import torchward
from torchward import causes


def test_the_list_names_every_cause():
    assert set(causes.catalogue()) <= set(torchward("causes").stdout.split())
    assert [cause["id"] for cause in json.loads(torchward("causes", "--json").stdout)["causes"]] == [
        *causes.catalogue()
    ]


def test_one_cause_is_shown_with_its_signs_and_fixes():
    output = torchward("causes", "checkpoint-truncated").stdout
    assert "truncated or empty" in output and "unexpected EOF" in output and "torchward repair" in output


def test_a_mistyped_cause_gets_one_line_and_a_suggestion():
    result = torchward("causes", "disk_ful")
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "did you mean disk-full?" in result.stderr
