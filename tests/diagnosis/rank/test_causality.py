"""What a program prints and lives through is not why it later died, unless it could have made that."""

import pytest

from tests.diagnosis.reading import FULL, GPU, answer, diagnosis_of, traceback, training
from torchward.render.diagnosis import describe_bug

BAD_IMAGE = "Could not read sample 7: cannot identify image file 'data/7.jpg'\n"
CUT = "RuntimeError: PytorchStreamReader failed reading zip archive: failed finding central directory"
TIMEOUT = "[rank0]:[E ProcessGroupNCCL.cpp:9] [Rank 0] Watchdog caught collective operation timeout: WorkNCCL()\n"
RAY_KILL = "(raylet) 1 Workers (tasks / actors) killed due to memory pressure (OOM)\n"
ENDINGS = {
    traceback("KeyError: 'lr'"): "none",
    traceback("AssertionError: no classes"): "none",
    traceback(GPU): "gpu-oom",
    traceback("RuntimeError: DataLoader worker (pid(s) 41) exited unexpectedly"): "worker-crash",
    "Killed\n": "oom-killed",
    "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2025-03-04T10:11:12 DUE TO TIME LIMIT ***\n": "preempted",
    training(2): "none",
}


@pytest.mark.parametrize(
    "noise",
    [
        "[E socket.cpp:500] [c10d] The server socket has failed to listen on any local network address.",
        "AttributeError: 'MessageFactory' object has no attribute 'GetPrototype'",
        "2025-03-04 10:11:12.1: I tensorflow/cuda_driver.cc:739] failed to allocate 9G: CUDA_ERROR_OUT_OF_MEMORY",
        "+ trap 'echo Received SIGTERM' TERM",
        "To avoid CUDA out of memory errors, use a smaller batch.",
        "A block this large can lead to out-of-memory errors.",
        "INFO: the job will save and exit if terminated by signal 15",
        "INFO: exit code 143 means that the job was stopped",
        "Address already in use, trying port 8889",
        "slurmstepd: error: Exceeded step memory limit at some point.",
        "[1]+  Terminated              tensorboard --logdir runs",
        "OSError: image file is truncated (3 bytes not processed), skipping it",
    ],
)
def test_harmless_noise_changes_no_answer(noise):
    assert [answer(f"device: cuda\n{noise}\n{ending}") for ending in ENDINGS] == [*ENDINGS.values()]


@pytest.mark.parametrize(
    ("ending", "expected"),
    [(traceback("KeyError: 'lr'"), []), (traceback(GPU), ["gpu-oom"]), ("Killed\n", ["oom-killed"]), (training(2), [])],
)
def test_a_reported_error_is_only_a_warning_where_the_end_has_its_own_reason(ending, expected):
    findings = [finding for finding in diagnosis_of(BAD_IMAGE + ending).findings if finding.confidence != "possible"]
    assert [finding.cause for finding in findings if finding.severity == "error"] == expected
    assert [finding.cause for finding in findings if finding.severity == "warning"] == ["corrupt-sample"]


def test_a_swallowed_error_explains_the_none_that_it_left():
    assert answer(BAD_IMAGE + traceback("TypeError: 'NoneType' object is not subscriptable")) == "corrupt-sample"


def test_a_full_disk_explains_any_error_straight_after_it():
    assert answer(traceback(FULL, function="keep") + traceback("KeyError: 'lr'")) == "disk-full"


def test_a_failed_write_is_no_second_finding_once_its_reason_is_known():
    log = "OSError: [Errno 122] Disk quota exceeded\n" + traceback("RuntimeError: basic_ios::clear: iostream error")
    assert [finding.cause for finding in diagnosis_of(log).findings] == ["disk-quota"]


def test_a_full_disk_makes_no_wrong_shape():
    assert answer(traceback(FULL, function="keep") + traceback("RuntimeError: the shapes do not match")) == "none"


@pytest.mark.parametrize(
    ("caught", "end", "expected"),
    [
        (CUT, "KeyError: 'state_dict'", "checkpoint-truncated"),
        (CUT, "AttributeError: 'Predictor' object has no attribute 'net'", "checkpoint-truncated"),
        (CUT, "KeyError: 'label'", "none"),
        (GPU, "RuntimeError: Expected all tensors to be on the same device", "gpu-oom"),
        (GPU, "ZeroDivisionError: division by zero", "gpu-oom"),
        (GPU, "AttributeError: 'Namespace' object has no attribute 'lr'", "none"),
        ("OSError: image file is truncated", "ValueError: expected an image, but got None", "corrupt-sample"),
        ("OSError: [Errno 98] Address already in use", "ValueError: no process group yet", "address-in-use"),
        ("RuntimeError: GPU has fallen off the bus", "ValueError: no GPUs", "gpu-fault"),
        (FULL, "OSError: image file is truncated", "disk-full"),
    ],
)
def test_a_caught_failure_explains_the_errors_of_going_on_without_what_it_cost(caught, end, expected):
    assert answer(traceback(caught, function="prepare") + traceback(end)) == expected


@pytest.mark.parametrize(
    ("write", "end", "expected"),
    [
        ("WARNING: not saved: unexpected pos 704 vs 598", CUT, "disk-full"),
        (f"WARNING: {FULL}", "FileNotFoundError: No such file or directory: out/a.safetensors", "disk-full"),
        (f"WARNING: {FULL}", "FileNotFoundError: [Errno 2] No such file or directory: 'conf/a.yaml'", "none"),
        (f"WARNING: {FULL}", '  File "json/__init__.py", line 9, in load\nJSONDecodeError: Extra data', "disk-full"),
        (f"WARNING: {FULL}", '  File "json/__init__.py", line 9, in loads\nJSONDecodeError: Extra data', "none"),
        (
            "mkdir: cannot create directory '/out/a': Read-only file system",
            "RuntimeError: Parent directory /out/a does not exist.",
            "read-only-filesystem",
        ),
        (
            "mkdir: cannot create directory '/out/a': Read-only file system",
            "RuntimeError: Parent directory /out/ab does not exist.",
            "missing-directory",
        ),
    ],
)
def test_a_failed_write_explains_a_later_error_about_the_file_that_it_spoiled(write, end, expected):
    assert answer(f"{write}\n{training(20)}{traceback(end)}") == expected


def test_an_error_that_points_back_is_explained_by_the_one_logged_before_it():
    logged = "".join(f"W0304 10:11:12.1 41 a.py:9] {line}\n" for line in traceback(CUT, function="read").splitlines())
    (finding, *_) = diagnosis_of(logged + traceback("RuntimeError: see the warning above")).findings
    assert (finding.cause, finding.severity) == ("checkpoint-truncated", "error")
    assert "The error at line 10 is a consequence." in finding.details


def test_a_bug_that_one_rank_caught_is_why_the_others_timed_out():
    diagnosis = diagnosis_of(training(5) + traceback("KeyError: 'label'", 1, "run") + TIMEOUT)
    assert (diagnosis.findings, diagnosis.exception.evidence.rank) == ((), 1)
    assert "(collective-timeout, on rank 0) is a consequence" in describe_bug(diagnosis)


def test_a_batch_that_one_rank_skipped_for_lack_of_memory_is_why_the_others_timed_out():
    assert answer(training(5) + "[rank1]: WARNING: CUDA out of memory, skipping the batch\n" + TIMEOUT) == "gpu-oom"


def test_a_caught_bug_that_broke_off_no_last_step_does_not_explain_a_timeout():
    caught = traceback("KeyError: 'label'", 1, "run")
    assert answer(training(5) + caught + training(3) + TIMEOUT) == "collective-timeout"
    assert answer(caught.replace("forward", "probe") + TIMEOUT) == "collective-timeout"
    for function in ("__getitem__", "__del__"):
        assert answer(training(5) + traceback("KeyError: 7", 1, function) + TIMEOUT) == "collective-timeout"


@pytest.mark.parametrize(("notice", "cause"), [(RAY_KILL, "oom-killed"), ("INFO: Received SIGUSR1\n", "preempted")])
def test_a_kill_or_a_signal_that_a_job_can_outlive_ends_it_only_if_training_stops(notice, cause):
    assert answer(training(5) + notice) == cause
    assert answer(training(5) + notice + training(4)) == "none"


def test_training_on_both_sides_of_a_handled_error_shows_that_it_was_survived():
    caught = traceback(FULL, function="keep")
    assert answer(training(3) + caught + training(3)) == "none"
    assert answer(caught + training(3)) == "disk-full"
    chain = f"{caught}\nDuring handling of the above exception, another exception occurred:\n\n{caught}"
    assert answer(training(3) + chain + training(3)) == "none"
