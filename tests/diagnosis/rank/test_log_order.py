import io

import pytest

from tests.diagnosis.reading import FULL, GPU, PEER, answer, diagnosis_of, traceback, training
from torchward.diagnosis.reader import diagnose, read_log
from torchward.findings import as_text
from torchward.render.diagnosis import describe_bug


def test_the_rank_that_failed_is_named_though_another_printed_first():
    (finding,) = diagnosis_of(traceback(PEER, 0) + traceback(FULL, 5)).findings
    assert (finding.cause, finding.evidence[0].rank, finding.evidence[0].line) == ("disk-full", 5, 10)
    assert "The error at line 5 (peer-lost, on rank 0) is a consequence." in finding.details


def test_512_identical_tracebacks_fold_into_one_finding():
    (finding,) = diagnosis_of("".join(traceback(GPU, (rank + 17) % 512) for rank in range(512))).findings
    assert len(finding.evidence) == 1
    assert "Rank 17 reported it first, then 511 other ranks." in finding.details


def test_an_ordinary_bug_is_shown_with_the_users_frame_not_its_consequences():
    diagnosis = diagnosis_of(traceback(PEER, 0) + traceback("ValueError: bad shape", 1))
    assert diagnosis.findings == ()
    assert (diagnosis.exception.type, diagnosis.exception.evidence.rank) == ("ValueError", 1)
    assert diagnosis.exception.frame == ("fit.py", 7, "<module>", "step(batch)")


def test_an_error_that_was_survived_is_only_a_warning():
    diagnosis = diagnosis_of(traceback(FULL, function="keep") + training(5) + traceback("NameError: x"))
    assert [(finding.cause, finding.severity) for finding in diagnosis.findings] == [("disk-full", "warning")]
    assert diagnosis.exception.type == "NameError"


def test_buffered_output_after_a_fatal_traceback_is_not_survival():
    assert answer(traceback(FULL) + training(200)) == "disk-full"


def test_buffered_output_does_not_hide_what_led_to_the_fatal_error():
    worker = traceback("OSError: [Errno 24] Too many open files", function="_feed")
    assert (
        answer(worker + traceback("RuntimeError: DataLoader timed out after 5 seconds") + training(50))
        == "fd-exhausted"
    )


def test_a_failed_optional_import_is_not_why_a_peer_was_lost():
    assert (
        answer(traceback("ModuleNotFoundError: No module named 'apex'", function="probe") + traceback(PEER))
        == "peer-lost"
    )


def test_an_ipython_traceback_keeps_its_class_and_frame():
    log = "KeyError      Traceback (most recent call last)\nCell In[2], line 1\n----> 1 row['x']\n\nKeyError: 'x'\n"
    error = diagnosis_of(log).exception
    assert (error.type, error.frame.source) == ("KeyError", "row['x']")


def test_of_several_attempts_in_one_log_the_last_is_explained():
    assert answer(traceback(FULL) + training(5) + traceback(GPU)) == "gpu-oom"


def test_a_restart_that_succeeds_leaves_no_error():
    assert answer(training(5) + traceback(GPU) + training(5) + "Training finished\n") == "none"


def test_candidates_come_in_order_with_the_command_that_tells_them_apart():
    findings = diagnosis_of("RuntimeError: basic_ios::clear: iostream error").findings
    assert [(finding.cause, finding.confidence) for finding in findings[:2]] == [
        ("disk-full", "likely"),
        ("disk-quota", "possible"),
    ]
    assert "df -i" in findings[0].fixes[-1].command


def test_a_sure_sign_settles_a_doubtful_one():
    assert answer("RuntimeError: basic_ios::clear: iostream error\nOSError: [Errno 122] Quota\n") == "disk-quota"


@pytest.mark.parametrize("log", [traceback("KeyboardInterrupt"), "SignalException: Process 41 got signal: 2\n"])
def test_ctrl_c_is_an_interruption_not_a_failure(log):
    diagnosis = diagnosis_of(log + traceback(PEER, 1))
    assert (diagnosis.interrupted, diagnosis.findings, diagnosis.exception) == (True, (), None)


def test_ctrl_c_after_a_worker_failed_does_not_hide_why_the_job_hung():
    worker = traceback("RuntimeError: unable to write to file </torch_1_2_0>", function="_feed")
    assert answer(worker + traceback("KeyboardInterrupt")) == "shm-exhausted"


def test_the_sample_that_the_guard_names_is_kept():
    note = "torchward: the sample that failed is dataset[17]\n"
    assert "dataset[17]" in as_text(diagnosis_of(traceback("OSError: image file is truncated") + note).findings[0])
    assert "dataset[17]" in diagnosis_of(traceback("KeyError: 3") + note).exception.sample
    dump = 'Fatal Python error: Segmentation fault\n  File "samples.py", line 9 in <loading sample 17>\n'
    crash = traceback("RuntimeError: DataLoader worker (pid 9) is killed by signal: Segmentation fault.")
    (finding,) = diagnosis_of(dump + crash).findings
    assert finding.cause == "worker-crash" and "It was loading sample 17." in finding.details


@pytest.mark.parametrize(
    ("clue", "expected"),
    [
        ("srun: launching", "#SBATCH --mem"),
        ("kubectl logs fit-0", "limits: {memory"),
        ("/home/u/.lsbatch/7.shell", "#BSUB"),
        ("fit-1  | starting", "mem_limit"),
    ],
)
def test_fixes_fit_the_platform_that_the_log_shows(clue, expected):
    assert expected in as_text(diagnosis_of(f"{clue}\nKilled\n").findings[0])


@pytest.mark.parametrize(
    ("log", "blamed"),
    [
        ('  File "fit.py", line 7, in <module>\n    print(config["lr"])\nKeyError: \'lr\'', True),
        (traceback("RuntimeError: mat1 and mat2 shapes cannot be multiplied (2x3 and 4x5)"), True),
        (traceback("NameError: name 'lr' is not defined"), True),
        (traceback("KeyError: 'llama'"), False),
        ('  File "fit.py", line 7, in <module>\n    raise ValueError(reason)\nValueError: bad node', False),
        ("  File \"fit.py\", line 7, in <module>\nAttributeError: module 'torch' has no attribute 'compile'", False),
        (traceback("RuntimeError: CUDA error: an illegal memory access was encountered"), False),
        (traceback("RuntimeError: cuDNN error: CUDNN_STATUS_INTERNAL_ERROR"), False),
        (traceback("ModuleNotFoundError: No module named 'peft'"), False),
        (traceback("requests.exceptions.ConnectionError: Connection aborted."), False),
        (traceback("ImportError: libcudnn.so.8: cannot open shared object file"), False),
    ],
)
def test_the_program_is_blamed_only_with_evidence(log, blamed):
    assert ("ordinary error in the program" in describe_bug(diagnosis_of(log))) is blamed


@pytest.mark.parametrize(("call", "expected"), [("sys.exit(main())", "gpu-oom"), ("import kernels", "none")])
def test_an_installed_script_dies_of_its_error_where_a_library_that_is_imported_goes_on(call, expected):
    log = traceback(GPU).replace("fit.py", "/env/site-packages/kit/sft.py").replace("step(batch)", call)
    assert answer(log + training(30)) == expected


def test_a_killed_process_is_named_by_its_rank_in_the_job_not_on_its_node():
    log = (
        "failed (exitcode: -9) local_rank: 1 (pid: 41) of binary: python\n"
        "Root Cause (first observed failure):\n  rank      : 9 (local_rank: 1)\n  exitcode  : -9 (pid: 41)\n"
    )
    assert "Rank 9 failed first." in diagnosis_of(log).findings[0].details


@pytest.mark.parametrize(
    ("earlier", "later"),
    [
        ("2025-12-31 23:59:58", "2026-01-01 00:00:03"),
        ("2024-06-02 10:00:00", "2025-06-01 10:00:00"),
        ("2025/12/31 23:59:58", "01/01/2026 00:00:03"),
        ("E1231 23:59:58.000001 77 api.py:12]", "E0101 00:00:03.000001 77 api.py:12]"),
        ("E1231 23:59:58.000001 77 api.py:12]", "2026-01-01 00:00:03"),
        ("2025-12-31 23:59:58", "E0101 00:00:03.000001 77 api.py:12]"),
        ("E0304 10:00:00.000001 77 api.py:12]", "2025-03-04 10:00:01"),
    ],
)
def test_logs_are_merged_in_order_of_time_across_a_new_year(earlier, later):
    logs = [read_log(io.BytesIO(f"{time} {FULL}".encode()), name) for name, time in [("a", earlier), ("b", later)]]
    assert [diagnose(order).findings[0].evidence[0].source for order in (logs, logs[::-1])] == ["a", "a"]
