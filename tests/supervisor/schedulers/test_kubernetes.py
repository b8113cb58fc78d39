"""A pod as the kubelet sets it up: a variable, a file mounted for the termination message, and a process 1."""

import pytest

POD = "export KUBERNETES_SERVICE_HOST=kubernetes.invalid"
FULL_DISK = "open('/dev/full', 'w', buffering=1).write('row\\n')"
TOKEN = "hf_" + "aB3xK9mQ2w" * 4


@pytest.fixture
def in_pod(jobs, mounts):
    log = jobs.folder / "kubelet/pods/1f0c/containers/train/5be1a2c3"
    log.parent.mkdir(parents=True)
    for path in (log, jobs.folder / "message"):
        path.touch()
    mounts.run("mount", "--bind", log, jobs.folder / "message", check=True)

    def run(source):
        jobs.shell(f'{POD}; "$@"', source, mounts=mounts)
        return log.read_text()

    return run


def test_the_finding_is_the_termination_message_until_a_run_succeeds(in_pod):
    assert in_pod(FULL_DISK).startswith("torchward: disk-full")
    assert in_pod("pass") == ""


def test_a_bug_is_named_without_its_secrets_and_within_the_limit(in_pod):
    message = in_pod(f"raise KeyError('{TOKEN} ' + 'é' * 9000)")
    assert message.startswith("torchward: KeyError")
    assert TOKEN not in message
    assert len(message.encode()) <= 4096


def test_a_message_of_the_jobs_own_is_left_alone(in_pod):
    assert in_pod(f"open('message', 'w').write('{{}}'); {FULL_DISK}") == "{}"


@pytest.mark.parametrize(("line", "warns"), [('"$@"; :', True), ('exec "$@"', False), ('trap : TERM; "$@"; :', False)])
def test_a_shell_that_keeps_the_pods_sigterm_is_a_warning(jobs, mounts, line, warns):
    pod = f"{POD}; exec setsid --wait unshare --pid --fork --mount-proc bash -c '{line}' bash \"$@\""
    done = jobs.shell(pod, "print('done')", mounts=mounts)
    assert done.stdout == "done\n"
    assert ("exec torchward run" in done.stderr) is warns
