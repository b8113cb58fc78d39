import copy
import json
import os
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.record.runs import Night, failed_run, read_job, resumed, saved, snapshot, trained, under_slurm, write_journal
from torchward.record.reading import reader
from torchward.record.reading.reader import UnreadableRecord, read_run
from torchward.render.report.html import run_as_html
from torchward.render.report.run import print_run, print_run_json
from torchward.render.report.runs import print_runs

ENTRIES = [entry for entry in failed_run() if entry["kind"] != "sample" or entry["time"] % 50 == 0]
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=4,
)


def test_a_record_cut_anywhere_after_its_first_line_gives_all_its_whole_lines(tmp_path):
    path = write_journal(tmp_path, ENTRIES)
    data = path.read_bytes()
    for length in range(data.index(b"\n") + 1, len(data), 37):
        path.write_bytes(data[:length])
        assert len(read_run(str(path)).entries) == data[: length + 1].count(b"\n") - 1


def test_kinds_and_keys_of_a_later_release_are_passed_over(tmp_path):
    entries = [{**entry, "new": 1} for entry in ENTRIES] + [{"kind": "new", "time": ENTRIES[-1]["time"]}]
    assert len(read_run(str(write_journal(tmp_path, entries))).entries) == len(ENTRIES) - 1


def test_a_later_format_is_refused_by_name(tmp_path):
    with pytest.raises(UnreadableRecord, match="later torchward"):
        read_run(str(write_journal(tmp_path, [{"kind": "run", "schema": 2}])))


def test_a_file_beyond_the_limit_is_refused(tmp_path):
    path = write_journal(tmp_path, ENTRIES)
    os.truncate(path, reader.LARGEST_RECORD + 1000)
    with pytest.raises(UnreadableRecord, match="over 64 MB"):
        read_run(str(path))


def test_another_machines_run_is_taken_to_live_until_it_has_long_been_silent(tmp_path):
    path = write_journal(tmp_path, ENTRIES[:-1])
    assert read_run(str(path)).state == "running"
    os.utime(path, (0, time.time() - 3600))
    assert read_run(str(path)).state == "abandoned"


@pytest.fixture(scope="module")
def cut_off(tmp_path_factory):
    """The entries of a resumed run under Slurm that has no ending."""
    submitted = 0, "submitted", {"command": ["sbatch", "job.sh"], "directory": "/app"}
    entries = submitted, resumed(1, 2), (1, "loaded", {"path": "a"}), saved(4, 4), snapshot(5, 5), trained(9, 3, 9)
    path = Night(tmp_path_factory.mktemp("night")).run(0, *entries, resume="/app/state", scheduled=under_slurm())
    return list(map(json.loads, path.read_text().splitlines()))


@settings(max_examples=100)
@given(st.data())
def test_a_record_with_any_value_replaced_is_shown_or_refused(tmp_path, capsys, cut_off, data):
    original = data.draw(st.sampled_from([ENTRIES, cut_off]))
    parent = entries = copy.deepcopy(original)
    while True:
        key = data.draw(st.sampled_from(list(parent) if isinstance(parent, dict) else range(len(parent))))
        if not (parent[key] and isinstance(parent[key], dict | list) and data.draw(st.integers(0, 4))):
            break
        parent = parent[key]
    parent[key] = data.draw(JSON)
    try:
        run = read_job(write_journal(tmp_path, entries))
    except UnreadableRecord:
        assert entries[0] != original[0]
        return
    print_run(run)
    print_run_json(run)
    print_runs([run], left_out=0)
    assert "\x1b" not in capsys.readouterr().out
    assert run_as_html(run).encode().endswith(b"</html>")
