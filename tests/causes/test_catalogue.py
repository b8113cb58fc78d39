import ast
import errno
import re
import shlex
import sys
from typing import get_args

import pytest

from tests.causes.examples import EXAMPLES
from tests.diagnosis.reading import answer
from tests.support.processes import ROOT, run
from torchward import causes
from torchward.causes import Platform, Situation, Trait
from torchward.causes.cause import Resource
from torchward.findings import Fix, as_text
from torchward.record import gauges
from torchward.record.masking import mask_finding
from torchward.render.catalogue import as_markdown

CAUSES = causes.catalogue()
EVERYWHERE = [frozenset(), *(frozenset([platform]) for platform in get_args(Platform))]


def commands(cause, *platforms, **facts):
    fixes = causes.finding(cause, "", situation=Situation(frozenset(platforms), **facts)).fixes
    return "\n".join(fix.command or "" for fix in fixes)


@pytest.mark.parametrize("cause", CAUSES.values(), ids=CAUSES)
def test_each_cause_has_an_example_an_explanation_and_a_fix_on_every_platform(cause):
    assert causes.get(cause.id) is cause
    assert EXAMPLES[cause.id]
    assert cause.summary.endswith(".") and len(cause.explanation) > 100
    assert all(list(cause.fixes(Situation(platforms))) for platforms in EVERYWHERE)


@pytest.mark.parametrize("cause", CAUSES.values(), ids=CAUSES)
def test_each_cause_names_only_causes_that_exist(cause):
    named = {*cause.follows, *cause.explains, *cause.looks_like, *(other for s in cause.signs for other in s.or_else)}
    assert named <= {*CAUSES, *Trait}


@pytest.mark.parametrize("cause", EXAMPLES)
def test_each_example_gets_its_cause(cause):
    assert [answer(log) for log in EXAMPLES[cause]] == [cause] * len(EXAMPLES[cause])


@pytest.mark.parametrize("cause", CAUSES)
def test_a_pasted_finding_leads_to_its_own_cause_and_a_pasted_warning_to_none(cause):
    for severity, expected in (("error", cause), ("warning", "none")):
        finding = causes.finding(cause, CAUSES[cause].summary, severity=severity, details=["Too many open files"])
        assert answer(f"torchward: {as_text(finding)}\n") == expected


def test_no_fix_advises_turning_weights_only_off():
    fixes = [fix for cause in CAUSES.values() for where in EVERYWHERE for fix in cause.fixes(Situation(where))]
    assert not [fix for fix in fixes if re.search(r"weights_only\W+False", f"{fix.text} {fix.command}")]


@pytest.mark.parametrize(
    ("cause", "platform", "expected"),
    [
        ("shm-exhausted", "docker", "--shm-size=20g"),
        ("shm-exhausted", "compose", "shm_size: 20gb"),
        ("shm-exhausted", "kubernetes", "medium: Memory, sizeLimit: 20Gi"),
        ("oom-killed", "slurm", "#SBATCH --mem=20G"),
        ("oom-killed", "lsf", "#BSUB -M 20GB"),
        ("oom-killed", "kubernetes", "memory: 20Gi"),
        ("storage-io-error", "colab", "force_remount=True"),
        ("address-in-use", "windows", "Get-NetTCPConnection"),
    ],
)
def test_fixes_fit_the_platform_and_the_numbers(cause, platform, expected):
    assert expected in commands(cause, platform, needed=10 * 2**30)


def test_a_hostile_path_stays_one_word_of_each_command():
    path = "-x/a b; touch $(pwned) 'c'/model.pt"
    for cause in CAUSES:
        for command in commands(cause, path=path).splitlines():
            if "pwned" in command and "torch." in command:
                assert path in [node.value for node in ast.walk(ast.parse(command)) if isinstance(node, ast.Constant)]
            elif "pwned" in command:
                assert {word.rstrip(";") for word in shlex.split(command) if "pwned" in word} <= {
                    f"./{path}",
                    f"./{path.rpartition('/')[0]}",
                }
    assert commands("missing-directory", "windows", path="C:\\it's\\a.pt").startswith('mkdir "C:\\it\'s"\n')


def test_the_callers_fixes_come_first_and_are_not_repeated():
    own = Fix("Resume.", "torchward latest ckpt")
    fixes = causes.finding("checkpoint-truncated", "", situation=Situation(path="ckpt/a.pt"), fixes=[own]).fixes
    assert [fix for fix in fixes if fix.command == own.command] == [fixes[0]] == [own]


def test_a_finding_imports_only_its_own_cause():
    script = "import sys; from torchward import causes; causes.finding('gpu-oom', ''); print(*sys.modules)"
    modules = run(sys.executable, "-c", script).stdout.split()
    assert [name for name in modules if name.startswith("torchward.causes.") and name.count(".") == 3] == [
        "torchward.causes.memory.gpu_oom"
    ]


def test_a_process_out_of_descriptors_still_gets_its_finding():
    script = """if True:
        import resource
        from torchward import causes
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
        print(causes.finding("fd-exhausted", "").cause)
    """
    assert run(sys.executable, "-c", script).stdout == "fd-exhausted\n"


@pytest.mark.parametrize("name", ["nonsense", "disk_full", "", "../cause", "storage"])
def test_an_unknown_cause_is_a_key_error(name):
    with pytest.raises(KeyError):
        causes.get(name)


def test_the_page_of_causes_is_current():
    page = (ROOT / "docs/causes.md").read_text("utf-8")
    assert page == as_markdown(), "run: python -m torchward.render.catalogue > docs/causes.md"


NEW_CAUSE = """
from errno import EXDEV

from torchward.causes.cause import Cause, Trait
from torchward.causes.signs import certain, in_frames, likely
from torchward.findings import Fix

CAUSE = Cause(
    id="tape-jam",
    summary="The tape jammed.",
    explanation="It happens.",
    signs=(certain("tape is jammed"), likely("ValueError", during=(in_frames("on tape", r"tapelib/.*:rewind"),))),
    fixes=lambda situation: [Fix("Use a pencil.")],
    restart_helps=True,
    traits=Trait.FAILED_WRITE,
    explains=("gpu-oom",),
    errnos=(EXDEV,),
)
"""
USES_THE_NEW_CAUSE = r"""
import errno, sys
import torchward, torchward.causes.storage
torchward.causes.storage.__path__.append(sys.argv[1])
from torchward import causes
from torchward.render.catalogue import as_markdown
from torchward.supervisor.restarts import FailedAttempt, reason_not_to_restart

JAM, STEPS = "The tape is jammed\n", "".join(f"step {n} loss 0.1\n" for n in range(9000))
for log in (
    STEPS + JAM + STEPS + "RuntimeError: unexpected EOF, expected 8 more bytes",
    "RuntimeError: CUDA out of memory.\n[E] " + JAM,
    'Traceback (most recent call last):\n  File "tapelib/io.py", line 3, in rewind\nValueError: 3',
):
    print(torchward.explain(log)[0].cause)
print(causes.for_errno(errno.EXDEV), "Use a pencil." in as_markdown())
print(reason_not_to_restart([FailedAttempt([causes.finding("tape-jam", "")], False, False, False)]))
"""


def test_one_new_file_adds_a_cause_that_is_matched_ranked_and_documented(tmp_path):
    (tmp_path / "tape_jam.py").write_text(NEW_CAUSE)
    result = run(sys.executable, "-c", USES_THE_NEW_CAUSE, tmp_path)
    assert result.stdout.split() == ["tape-jam"] * 4 + ["True", "None"], result.stderr


def test_no_module_outside_causes_lists_or_compares_cause_ids():
    def is_id(node):
        return isinstance(node, ast.Constant) and node.value in CAUSES

    offenders = []
    for path in (ROOT / "src/torchward").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))) if path.parent.parent.name != "causes" else ():
            listed = node.elts if isinstance(node, ast.List | ast.Set | ast.Tuple) else []
            listed = [*node.keys, *node.values] if isinstance(node, ast.Dict) else listed
            compared = list(ast.walk(node)) if isinstance(node, ast.Compare | ast.MatchValue) else []
            if sum(map(is_id, listed)) > 1 or any(map(is_id, compared)):
                offenders.append(f"{path.relative_to(ROOT)}:{node.lineno}")
    assert offenders == []


def test_each_errno_has_one_cause_even_in_a_process_out_of_descriptors():
    declared = [(code, cause.id) for cause in CAUSES.values() for code in cause.errnos]
    assert [(code, causes.for_errno(code)) for code, _ in declared] == declared
    assert (causes.for_errno(errno.ENOSPC), causes.for_errno(errno.EINVAL)) == ("disk-full", None)


def test_each_resource_is_a_gauge():
    assert set(get_args(Resource)) <= {value for value in vars(gauges).values() if isinstance(value, str)}


def test_masking_changes_no_fix_of_the_catalogue():
    findings = [causes.finding(cause, "", situation=Situation(where)) for cause in CAUSES for where in EVERYWHERE]
    assert [finding for finding in set(findings) if mask_finding(finding) != finding] == []


def test_no_fix_refers_to_candidates_that_may_not_be_shown():
    steps = [cause.confirm(Situation()).text for cause in CAUSES.values() if cause.confirm]
    assert not [text for text in steps if re.search(r"\b(?:them apart|the two|candidates)\b", text)]
