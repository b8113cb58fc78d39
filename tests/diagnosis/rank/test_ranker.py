"""A failure that the guard saw is the root cause only if the job died of it."""

from dataclasses import replace

import pytest

from tests.diagnosis.reading import GPU, diagnosis_under_run, grades, traceback, training
from torchward.diagnosis.rank.observations import GuardReport, StopSignal
from torchward.findings import Finding, root_cause

CUT = Finding("checkpoint-truncated", "certain", "error", "ckpt/new.pt is cut short.")
TOO_LARGE = Finding("file-too-large", "certain", "error", "Saving ckpt/a.pt failed: File too large.")
HANG = Finding("hang", "certain", "error", "No progress.")
FAILED_LOAD, FAILED_SAVE = GuardReport(CUT), GuardReport(TOO_LARGE, save_path="/run/ckpt/a.pt")

NO_DIRECTORY = "RuntimeError: PytorchStreamReader failed reading zip archive: failed finding central directory"
WRITE_FAILED = "RuntimeError: [enforce fail] PytorchStreamWriter failed writing file data/1: file write failed"
PEER_LOST = "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [127.0.0.1]:9921"
WORKER_CRASH = "RuntimeError: DataLoader worker (pid 41) is killed by signal: Segmentation fault."
OTHER_ENDINGS = {
    "RuntimeError: Error(s) in loading state_dict for Net:": "state-dict-mismatch",
    "_pickle.UnpicklingError: Unsupported global: GLOBAL argparse.Namespace": "weights-only-blocked",
    "_pickle.UnpicklingError: invalid load key, 'v'.": "git-lfs-pointer",
    "SafetensorError: Error while deserializing header: MetadataIncompleteBuffer": "checkpoint-truncated",
    "PermissionError: [Errno 13] Permission denied: '/data/b.txt'": "permission-denied",
    "OSError: [Errno 27] File too large: '/data/b.txt'": "file-too-large",
    "RuntimeError: DataLoader timed out after 5 seconds": "loader-timeout",
    WORKER_CRASH: "worker-crash",
    GPU: "gpu-oom",
    "KeyError: 'lr'": None,
}


def noted(message, finding, **keywords):
    return traceback(f"{message}\ntorchward: {finding.summary}", **keywords)


def root(log, *reports, **observed):
    return root_cause(diagnosis_under_run(log, reports=reports, **observed).findings)


@pytest.mark.parametrize("report", [FAILED_LOAD, FAILED_SAVE], ids=["load", "save"])
@pytest.mark.parametrize(("ending", "cause"), OTHER_ENDINGS.items())
def test_a_failure_caught_in_silence_never_replaces_the_error_that_ended_the_job(report, ending, cause):
    findings = diagnosis_under_run(traceback(ending), reports=(report,)).findings
    assert getattr(root_cause(findings), "cause", None) == cause
    assert report.finding not in findings
    assert replace(report.finding, severity="warning") in findings


@pytest.mark.parametrize("function", ["resume", "<module>"])
@pytest.mark.parametrize(("ending", "cause"), OTHER_ENDINGS.items())
def test_a_failed_load_that_was_printed_and_recovered_from_is_not_blamed(function, ending, cause):
    finding = root(
        noted(NO_DIRECTORY, CUT, function=function) + traceback(ending), replace(FAILED_LOAD, recovered=True)
    )
    assert getattr(finding, "cause", None) == cause and finding != CUT


@pytest.mark.parametrize("recovered", [False, True])
def test_the_guards_finding_replaces_the_logs_guess_for_the_fatal_exception(recovered):
    for message, report in [(NO_DIRECTORY, FAILED_LOAD), (WRITE_FAILED, FAILED_SAVE), ("IndexError: 0", FAILED_LOAD)]:
        diagnosis = diagnosis_under_run(noted(message, report.finding), reports=(replace(report, recovered=recovered),))
        assert (diagnosis.findings, diagnosis.exception) == ((report.finding,), None)


def test_an_error_printed_without_its_note_is_still_matched_with_the_report():
    assert root(f"giving up: {NO_DIRECTORY}\n", FAILED_LOAD) == CUT
    assert root(traceback(WRITE_FAILED), FAILED_SAVE) == TOO_LARGE
    assert root(f"trying an older one: {NO_DIRECTORY}\n", replace(FAILED_LOAD, recovered=True)) is None


def test_of_two_damaged_files_the_one_that_ended_the_job_is_the_cause():
    pointer = Finding("git-lfs-pointer", "certain", "error", "ckpt/old.pt is a Git LFS pointer.")
    handling = "\nDuring handling of the above exception, another exception occurred:\n\n"
    for first in ("", noted(NO_DIRECTORY, CUT, function="resume"), noted(NO_DIRECTORY, CUT) + handling):
        log = first + noted("_pickle.UnpicklingError: Unsupported operand 118", pointer)
        findings = diagnosis_under_run(log, reports=(FAILED_LOAD, GuardReport(pointer))).findings
        assert findings == (pointer, replace(CUT, severity="warning"))


def test_a_silent_exit_is_blamed_on_a_failure_that_the_job_did_not_recover_from():
    assert root("could not save\n", FAILED_SAVE) == TOO_LARGE
    assert root("could not load\n", FAILED_LOAD) == replace(CUT, confidence="likely")
    assert root("", replace(FAILED_LOAD, recovered=True)) is None


@pytest.mark.parametrize(
    ("exit_code", "cause"),
    [
        (134, "native-crash"),
        (137, None),
        (139, "native-crash"),
        (132, "illegal-instruction"),
        (0xC0000005, "native-crash"),
    ],
)
def test_a_crash_or_a_kill_is_not_blamed_on_a_caught_failure(exit_code, cause):
    found = root("", FAILED_LOAD, FAILED_SAVE, exit_code=exit_code)
    assert (found and found.cause) == cause


@pytest.mark.parametrize("log", ["", noted(NO_DIRECTORY, CUT, function="resume")], ids=["silent", "printed"])
def test_a_hang_or_a_stop_is_not_blamed_on_a_caught_load(log):
    for observed, cause in [({"hang": HANG}, "hang"), ({"stop": StopSignal("SIGTERM", "run")}, "preempted")]:
        findings = diagnosis_under_run(log, 143, reports=(FAILED_LOAD,), **observed).findings
        assert grades(findings) == [(cause, "certain", "error"), (CUT.cause, "certain", "warning")]


def test_a_failure_that_a_rank_died_of_explains_a_hang_and_outranks_a_stop():
    log = noted(WRITE_FAILED, TOO_LARGE)
    assert root(log, FAILED_SAVE, hang=HANG) == root(log, FAILED_SAVE, stop=StopSignal("SIGTERM", "run")) == TOO_LARGE


def test_a_lost_peer_is_explained_only_by_a_failure_that_the_surviving_rank_did_not_share():
    on_rank = [replace(FAILED_LOAD, rank=rank) for rank in range(2)]
    assert root(traceback(PEER_LOST, 0), on_rank[1]) == replace(CUT, confidence="likely")
    assert root(traceback(PEER_LOST, 0), on_rank[1], on_rank[0]).cause == "peer-lost"


def test_an_unsafe_fork_explains_a_dead_worker_only_if_it_always_breaks():
    fonts = Finding("fork-unsafe", "likely", "error", "matplotlib had fonts open.")
    cuda = Finding("cuda-after-fork", "possible", "error", "CUDA had been started.")
    assert root(traceback(WORKER_CRASH), fork_hazards=(fonts, cuda)).summary == fonts.summary
    findings = diagnosis_under_run(traceback(WORKER_CRASH), fork_hazards=(cuda,)).findings
    assert [finding.cause for finding in findings] == ["worker-crash", "cuda-after-fork"]
    in_child = traceback("RuntimeError: Cannot re-initialize CUDA in forked subprocess.")
    assert root(in_child, fork_hazards=(cuda,)).confidence == "certain"
    assert diagnosis_under_run(traceback("KeyError: 1"), fork_hazards=(fonts,)).findings == ()


def test_a_traceback_from_a_top_level_handler_is_not_fatal_if_the_job_recovered():
    log, report = noted(NO_DIRECTORY, CUT), replace(FAILED_LOAD, recovered=True)
    assert root(log, report, exit_code=3) is root(log + training(5), report) is None
    assert root(log, report, exit_code=139).cause == "native-crash"
    assert root(log, report, exit_code=143, stop=StopSignal("SIGTERM", "run")).cause == "preempted"
    assert root(log, report, exit_code=143, hang=HANG) == HANG
