import pytest

from tests.record.runs import DISK_FULL, START, read_job, report_of, write_journal
from torchward.findings.finding import as_warning
from torchward.render.report import run_summary

GB = 10**9


@pytest.fixture
def highlighted(tmp_path):
    """Record a run in which /data was the fullest disk all along while /data2 filled, and return the chosen disk."""

    def highlighted(failed_save=None, saves=(), finding=DISK_FULL):
        def sample(used):
            disks = {"/": [GB, 100 * GB], "/data": [990 * GB, 1000 * GB], "/data2": [used, 10 * GB]}
            return {"kind": "sample", "gauges": {f"disk:{mount}": reading for mount, reading in disks.items()}}

        entries = [
            {"kind": "run", "schema": 1, "command": ["python"], "directory": "/data2/app", "host": "node"},
            sample(GB),
            *({"kind": "checkpoint", "path": "a.pt", "bytes": size, "seconds": 1, "count": 1} for size in saves),
            sample(7 * GB),
            *([{"kind": "save-failed", "path": failed_save}] if failed_save else []),
            {"kind": "finished", "report": report_of(1, [finding])},
        ]
        run = read_job(write_journal(tmp_path, [{**e, "time": START + n} for n, e in enumerate(entries)]))
        return run_summary.exhausted_resource(run, run.findings, run_summary.resources(run)).device

    return highlighted


@pytest.mark.parametrize("saves", [[], [6 * GB]])
def test_a_failed_save_highlights_the_disk_that_holds_its_path(highlighted, saves):
    assert highlighted("/data2/ckpt/a.pt", saves) == highlighted("ckpt/a.pt", saves) == "/data2"
    assert highlighted("/data/a.pt", saves) == "/data"


@pytest.mark.parametrize("saves", [[], [6 * GB]])
def test_a_path_whose_own_disk_had_room_is_taken_for_a_symlink_to_the_fullest(highlighted, saves):
    assert highlighted("/home/ada/ckpt/a.pt", saves) == "/data"


def test_a_forecast_highlights_the_disk_that_was_filling(highlighted):
    assert highlighted(finding=as_warning(DISK_FULL)) == "/data2"
