import functools
from types import SimpleNamespace

import pytest
import torch

from tests.guard.jobs import Listener, dies_in_child, forked, protect
from torchward.guard.loaders.forks import find_hazards


def matplotlib(version, drew=True):
    get_font = functools.cache(str)
    if drew:
        get_font("DejaVuSans.ttf")
    return {
        "matplotlib": SimpleNamespace(__version__=version),
        "matplotlib.font_manager": SimpleNamespace(_get_font=get_font),
    }


@pytest.mark.parametrize(
    ("modules", "platform", "expected"),
    [
        (matplotlib("3.1.1"), "darwin", [("fork-unsafe", "likely")]),
        (matplotlib("3.2.2"), "linux", [("fork-unsafe", "possible")]),
        (matplotlib("3.2.2", drew=False), "darwin", []),
        (matplotlib("3.1.0"), "darwin", []),
        (matplotlib("3.10.1"), "darwin", []),
        ({"jax._src.xla_bridge": SimpleNamespace(_backends={"cpu": 1})}, "linux", [("fork-unsafe", "possible")]),
        ({"jax._src.xla_bridge": SimpleNamespace(_backends={}), "torch.cuda": None}, "linux", []),
    ],
)
def test_a_library_is_a_hazard_only_in_a_bad_version_and_state(modules, platform, expected):
    assert [(hazard.cause, hazard.confidence) for hazard in find_hazards(modules, platform)] == expected


@forked
def test_run_is_told_once_of_a_fork_after_cuda_has_started():
    run = Listener()
    protect()
    dies_in_child(lambda: None)
    assert run.events("fork") == []
    torch.cuda._initialized = True
    for _ in range(2):
        dies_in_child(lambda: None)
    assert [event["finding"]["cause"] for event in run.events("fork")] == ["cuda-after-fork"]
