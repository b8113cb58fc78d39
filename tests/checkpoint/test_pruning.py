import errno
import os
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torchward
from tests.checkpoint.test_checkpoints import count_to, flip_a_bit, listing
from tests.storage.faults import each_failure, power_losses
from tests.test_stored_data import STORED
from torchward.checkpoint.pruning import Retention, StepSummary
from torchward.storage import locations


def steps_in(folder):
    return [int(name[5:13]) for name in listing(folder) if name.startswith("step-")]


def test_the_last_few_and_every_nth_are_kept(tmp_path):
    count_to(tmp_path, 11, 1, keep=2, keep_every=4)
    assert steps_in(tmp_path) == [4, 8, 10, 11]


def test_the_best_are_kept_across_restarts(tmp_path):
    scores = [(5, 1), (1, 2), (float("nan"), float("nan")), (1, 9), (3, 3), (4, 4)]
    for step, (loss, accuracy) in enumerate(scores, start=1):
        checkpoints = torchward.Checkpoints(tmp_path, 1, keep_lowest="loss", keep_highest="accuracy")
        checkpoints.save(step, {}, {"loss": torch.tensor(loss), "accuracy": accuracy})
    assert steps_in(tmp_path) == [2, 4, 6]


@pytest.mark.parametrize("by_hand", [False, True])
def test_steps_takes_the_metric_from_state_or_from_a_save_in_its_body(tmp_path, by_hand):
    state = {} if by_hand else {"loss": None}
    with torchward.Checkpoints(tmp_path, keep=1, keep_lowest="loss") as checkpoints:
        for step in checkpoints.steps(state, 6, every=1):
            if step % 2 == 0 and by_hand:
                checkpoints.save(step, state, {"loss": abs(step - 4)})
            elif step % 2 == 0:
                state["loss"] = abs(step - 4)
    assert steps_in(tmp_path) == [4, 6]


def test_a_metric_that_no_checkpoint_has_is_pointed_out_once(tmp_path, caplog):
    count_to(tmp_path, 4, 1, keep=1, keep_lowest="los")
    assert caplog.text.count("no checkpoint has a metric 'los'") == 1


def test_only_torchwards_own_checkpoints_are_pruned(tmp_path):
    count_to(tmp_path, 3, 3)
    torch.save({"count": 1}, tmp_path / "step-00000001.pt")
    os.link(tmp_path / "step-00000003.pt", tmp_path / "step-00000002.pt")
    os.link(tmp_path / "step-00000003.pt", tmp_path / "best.pt")
    (tmp_path / "step-00000000").mkdir()
    (tmp_path / "step-00000000" / "notes.txt").write_text("mine")
    count_to(tmp_path, 5, 1, keep=1)
    assert listing(tmp_path) == ["best.pt", "step-00000000", "step-00000001.pt", "step-00000002.pt", "step-00000005.pt"]


def test_a_later_step_is_never_pruned_nor_makes_the_new_one_go(tmp_path):
    for step in (9, 1, 2):
        torchward.Checkpoints(tmp_path, keep=1).save(step, {})
    assert steps_in(tmp_path) == [2, 9]


@pytest.mark.parametrize("damage", [flip_a_bit, lambda path: os.truncate(path, 100)], ids=["flipped", "cut"])
def test_a_damaged_checkpoint_does_not_count_as_kept(tmp_path, damage):
    count_to(tmp_path, 3, 1, keep=3)
    damage(tmp_path / "step-00000002.pt")
    count_to(tmp_path, 4, 1, keep=3)
    assert steps_in(tmp_path) == [1, 3, 4]
    assert ".step-00000002.pt.set-aside" in listing(tmp_path)


def test_nor_does_one_that_was_damaged_while_the_job_ran(tmp_path):
    with torchward.Checkpoints(tmp_path, keep=2, background=False) as checkpoints:
        for step in checkpoints.steps({}, 3, every=1):
            if step == 3:
                flip_a_bit(tmp_path / "step-00000002.pt")
                os.utime(tmp_path / "step-00000002.pt", (1, 1))
    assert steps_in(tmp_path) == [1, 3]


def test_a_power_loss_at_any_point_leaves_a_whole_checkpoint(tmp_path):
    count_to(tmp_path, 1)
    old = (tmp_path / "step-00000001.pt").read_bytes()
    outcomes = power_losses(tmp_path, lambda: count_to(tmp_path, 2, keep=1))
    new = (tmp_path / "step-00000002.pt").read_bytes()
    for finished, tree in outcomes:
        assert tree.get("step-00000002.pt") == new or (not finished and tree["step-00000001.pt"] == old)


def test_whichever_call_fails_a_good_checkpoint_stays_and_a_lost_save_raises(tmp_path):
    def prepare():
        for path in tmp_path.iterdir():
            path.unlink()
        count_to(tmp_path, 1)

    for call, raised in each_failure(prepare, lambda: count_to(tmp_path, 2, keep=1), OSError(errno.EIO, "io")):
        assert torchward.Checkpoints(tmp_path).restore({"count": 0}) in ((1, 2) if raised else (2,)), call


@given(
    st.dictionaries(st.integers(0, 30), st.dictionaries(st.just("loss"), st.floats()), min_size=1),
    st.integers(1, 5),
    st.none() | st.integers(1, 9),
)
def test_what_is_asked_for_is_never_surplus(steps, last, every):
    kept = steps.keys() - Retention(last, every, lowest="loss").surplus(
        {step: StepSummary(steps[step]) for step in steps}
    )
    losses = {
        step: loss for step, metrics in steps.items() if (loss := metrics.get("loss")) is not None and loss == loss
    }
    milestones = {step for step in steps if every and step % every == 0}
    assert len(kept - milestones - set(sorted(steps)[-last:])) <= 1
    assert kept >= milestones | set(sorted(steps)[-last:])
    assert not losses or min(losses.values()) in [losses.get(step) for step in kept]


def diverge(folder, total, at, bad=torch.nan, wrap=lambda model: model):
    model = torch.nn.Linear(2, 2)
    with torchward.Checkpoints(folder, keep=2) as checkpoints:
        for step in range(len(steps_in(folder)) and steps_in(folder)[-1], total):
            model.weight.data[1, 1] = bad if step + 1 >= at else 1
            checkpoints.save(step + 1, {"model": wrap(model), "best_loss": torch.tensor(torch.inf)})


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("wrap", [lambda model: model, torch.nn.Module.state_dict], ids=["model", "state_dict"])
def test_the_newest_finite_checkpoint_is_never_pruned(tmp_path, caplog, bad, wrap):
    diverge(tmp_path, 6, 3, bad, wrap)
    assert steps_in(tmp_path) == [2, 5, 6]
    assert caplog.text.count("not finite") == 1
    assert "saved at step 3 are not finite" in caplog.text
    assert "step-00000002.pt is finite" in caplog.text
    diverge(tmp_path, 8, 3, bad, wrap)
    assert steps_in(tmp_path) == [2, 7, 8]
    diverge(tmp_path, 9, 99, bad, wrap)
    assert steps_in(tmp_path) == [8, 9]


def test_restoring_parameters_that_are_not_finite_is_pointed_out(tmp_path, caplog):
    diverge(tmp_path, 3, 2)
    torchward.Checkpoints(tmp_path).restore({"model": torch.nn.Linear(2, 2), "best_loss": None})
    assert "restored at step 3 are not finite" in caplog.text


def test_checkpoints_of_the_first_release_stay_until_one_is_known_to_be_finite(tmp_path):
    shutil.copytree(STORED / "v1-one-process", tmp_path, dirs_exist_ok=True)
    diverge(tmp_path, 6, 4)
    assert steps_in(tmp_path) == [3, 5, 6]
    diverge(tmp_path, 7, 99)
    assert steps_in(tmp_path) == [6, 7]


def test_large_half_precision_weights_are_finite(tmp_path, caplog):
    kinds = (torch.float16, torch.bfloat16, torch.complex64, torch.float8_e4m3fn, torch.int8)
    torchward.Checkpoints(tmp_path).save(1, {"w": [torch.full((9999,), 100.0).to(kind) for kind in kinds]})
    assert not caplog.text


def test_the_folder_is_not_listed_at_every_save(tmp_path, monkeypatch):
    listings, entries = [], locations.entries
    monkeypatch.setattr(locations, "entries", lambda folder: listings.append(folder) or entries(folder))
    with torchward.Checkpoints(tmp_path, keep=2, keep_every=3, background=False) as checkpoints:
        for step in checkpoints.steps({}, 11, every=1):
            if step == 2:
                listings.clear()
    assert (listings, steps_in(tmp_path)) == ([], [3, 6, 9, 10, 11])


@pytest.mark.parametrize(
    ("change", "left"),
    [
        (lambda folder: os.unlink(folder / "step-00000002.pt"), [1, 3]),
        (lambda folder: torch.save({"mine": 1}, folder / "step-00000001.pt"), [1, 2, 3]),
    ],
    ids=["a kept one is deleted", "a surplus one is replaced"],
)
def test_what_the_user_changes_between_saves_is_seen_before_anything_is_removed(tmp_path, change, left):
    with torchward.Checkpoints(tmp_path, keep=2, background=False) as checkpoints:
        for step in checkpoints.steps({}, 3, every=1):
            if step == 3:
                change(tmp_path)
    assert steps_in(tmp_path) == left


@settings(max_examples=15)
@given(st.lists(st.tuples(st.integers(0, 8), st.integers(0, 3)), max_size=8, unique_by=lambda save: save[0]))
def test_pruning_from_memory_keeps_what_pruning_from_a_listing_does(tmp_path_factory, saves):
    options = {"keep": 2, "keep_every": 4, "keep_lowest": "loss", "background": False}
    remembered, listed = tmp_path_factory.mktemp("remembered"), tmp_path_factory.mktemp("listed")
    with torchward.Checkpoints(remembered, **options) as checkpoints:
        for step, loss in saves:
            checkpoints.save(step, {}, {"loss": loss})
            torchward.Checkpoints(listed, **options).save(step, {}, {"loss": loss})
            assert steps_in(remembered) == steps_in(listed)
