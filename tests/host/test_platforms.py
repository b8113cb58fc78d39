import pytest

from tests.host.trees import write_tree
from torchward.host.platforms import platforms_of


@pytest.mark.parametrize(
    ("variables", "file", "expected"),
    [
        ("", "etc/hosts", ""),
        ("", ".dockerenv", "docker"),
        ("", "run/.containerenv", "docker"),
        ("KUBERNETES_SERVICE_HOST", ".dockerenv", "kubernetes"),
        ("COLAB_RELEASE_TAG", ".dockerenv", "colab"),
        ("COLAB_RELEASE_TAG KAGGLE_KERNEL_RUN_TYPE JPY_PARENT_PID", ".dockerenv", "kaggle notebook"),
        ("SLURM_JOB_ID", "etc/hosts", "slurm"),
        ("LSB_JOBID", ".dockerenv", "lsf docker"),
    ],
)
def test_the_platform_is_the_one_whose_settings_the_user_can_change(tmp_path, variables, file, expected):
    environ = dict.fromkeys(variables.split(), "1")
    assert platforms_of(environ, "linux", write_tree(tmp_path, {file: ""})) == set(expected.split())
