"""Every cause's fixes, in every situation: nothing to fill in, nothing done already, nothing that is out of place."""

import itertools
import re
from dataclasses import replace
from functools import cache
from typing import get_args

import pytest

from tests.causes.examples import EXAMPLES
from torchward import causes
from torchward.causes import Platform, Situation
from torchward.findings.job import Job

CAUSES = causes.catalogue()
OPTIONS = ("--resume", "--spill-dir", "--wait-for-space", "--hang-timeout", "--restarts", "--requeue")
PLAIN_RUN = Job(("python", "fit.py", "--lr", "0.1"))
JOBS = {
    "a log": Job(),
    "run": PLAIN_RUN,
    "run with torchrun": Job(("torchrun", "--nproc-per-node", "2", "fit.py")),
    "run with every option": PLAIN_RUN._replace(options=OPTIONS, saves=("ckpt/a_1.pt",), saves_on_request=True),
    "run with Checkpoints": PLAIN_RUN._replace(saves=("ckpt/step-1",), saves_on_request=True),
    "a notebook": Job(in_notebook=True, model="net"),
}
FACTS = (
    {},
    {"path": "/tmp/exp/ckpt/a_2.pt", "mount": "/tmp", "needed": 250_000, "elsewhere": "/scratch/me", "kept": 1},
    {"path": "/home/me/.cache/huggingface/hub/x.bin"},
)
PLACES = [frozenset(), *(frozenset([name]) for name in get_args(Platform)), frozenset(["slurm", "docker"])]
PLACEHOLDER = re.compile(
    r"\b(?:\w*FOLDER|FILE|DIR|PATH|NODE|POD|PID|CLAIM|CONTAINER|OWNER|NAME|None|TheClass|eth0)\b(?![:=])"
    r"|that disk|/other/|/big/|/host/|/path/to|train\.py|\.\.\.|<[a-z -]+>|\{(?:file|folder|disk)\}"
)
SHELL_PROGRAM = r"(?:df|du|ls|mkdir|mv|export|ulimit|sudo|pip|uv|torchward|torchrun|nvidia-smi|python|git) "


def fixes_of(cause, situation):
    return [*cause.fixes(situation), *([cause.confirm(situation)] if cause.confirm else [])]


@cache
def advice(name):
    """Return each situation with its fixes. The cause's example logs serve as the messages."""
    messages = ["", *(" ".join(log.split())[-2000:] for log in EXAMPLES[name])]
    situations = [
        *(Situation(where, job=job, **facts) for where, job, facts in itertools.product(PLACES, JOBS.values(), FACTS)),
        *(Situation(message=message, job=job) for message in messages for job in JOBS.values()),
    ]
    return [(situation, fixes_of(CAUSES[name], situation)) for situation in situations]


def text_of(fix):
    return "" if "SBATCH" in (fix.command or "") else fix.text  # sbatch has options with the same names as run's.


def command_of(fix):
    return fix.command or ""


def assert_never_said(pattern, when=lambda situation: True, part=lambda fix: f"{fix.text}\n{command_of(fix)}"):
    """No cause says anything that matches `pattern`, in any situation for which `when` holds."""
    said = {(name, part(fix)) for name in CAUSES for s, fixes in advice(name) if when(s) for fix in fixes}
    offenders = "\n".join(sorted(f"{name}: {text!r}" for name, text in said if re.search(pattern, text)))
    if offenders:
        pytest.fail(offenders, pytrace=False)


def test_no_fix_has_a_placeholder():
    assert_never_said(PLACEHOLDER)


def test_every_situation_gets_a_fix_except_a_stop_that_the_job_was_ready_for():
    without = {name for name in CAUSES for _, fixes in advice(name) if not fixes}
    assert {name for name in without if not causes.has(name, causes.Trait.STOP_REQUEST)} == set()


def test_no_option_is_recommended_to_a_run_that_has_it():
    added = rf"(?<!raise )(?<!Raise )(?<![\w-])(?:{'|'.join(OPTIONS)})(?![\w-])"
    assert_never_said(added, lambda s: s.job.options, text_of)


def test_a_job_that_saves_on_request_is_not_told_to_learn_that():
    assert_never_said(r"add --resume|Checkpoints", lambda s: s.job.saves_on_request)


def test_what_the_guard_does_is_not_recommended_to_a_job_that_has_it():
    assert_never_said(r"(?:with|use|under) `torchward run|(?i:faulthandler)|ulimit -Hn", lambda s: s.under_run)
    assert_never_said("%load_ext", lambda s: s.job.in_notebook)


def test_a_command_for_run_is_the_jobs_own():
    assert_never_said(r"torchward run(?!.* -- .*fit\.py)", part=command_of)


def test_a_variable_that_is_set_already_is_not_recommended():
    repeated = set()
    for name in CAUSES:
        for situation, fixes in advice(name):
            for fix in fixes if situation.job is PLAIN_RUN else ():
                if re.fullmatch(r"export(?: \w+=[\w:./,]+)+", fix.command or ""):
                    job = PLAIN_RUN._replace(environment=dict(word.split("=") for word in fix.command.split()[1:]))
                    if fix in fixes_of(CAUSES[name], replace(situation, job=job)):
                        repeated.add((name, fix.command))
    assert repeated == set()


def test_only_run_itself_says_to_resume_because_only_it_knows_of_a_save():
    assert_never_said(r"(?i)resume from the newest", lambda s: s.under_run)


def test_one_checkpoint_is_not_taken_for_many():
    assert_never_said(r"(?:fewer|older|oldest) checkpoints", lambda s: s.kept == 1)


@pytest.mark.parametrize(
    ("pattern", "is_out_of_place"),
    [
        (r"(?i)docker|compose", lambda s: s.is_here and not s.on("docker", "compose") and not s.says("docker")),
        (r"(?i)docker", lambda s: s.on("slurm", "lsf", "kubernetes", "sagemaker", "vertex", "colab", "kaggle")),
        (r"SBATCH|sacct", lambda s: not s.on("slurm") and not s.message),
        (r"torchrun", lambda s: s.job is PLAIN_RUN and not s.message),
        (r"TMPDIR", lambda s: s.path and not s.message),
        (r"HF_HOME", lambda s: s.is_here and s.mount and not s.message),
    ],
    ids=["docker here", "docker on a host", "slurm", "torchrun", "TMPDIR", "caches"],
)
def test_no_advice_is_for_something_that_the_job_does_not_use(pattern, is_out_of_place):
    assert_never_said(pattern, is_out_of_place)


def test_a_notebook_gets_commands_that_a_cell_can_run():
    def in_notebook(situation):
        return situation.job.in_notebook and situation.platforms <= {"notebook", "colab", "kaggle"}

    assert_never_said(rf"^{SHELL_PROGRAM}|^!(?:export|ulimit -\w \S)", in_notebook, command_of)
    assert_never_said("torchward run", in_notebook)
