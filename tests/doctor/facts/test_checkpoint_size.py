from torchward.doctor.facts.checkpoint_size import measure_checkpoints
from torchward.doctor.facts.job import Job


def measure(tmp_path, sizes, **job):
    for name, size in sizes.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(bytes(size))
    return measure_checkpoints(Job(checkpoint_dir=str(tmp_path), **job))


def test_a_newest_checkpoint_that_was_cut_short_does_not_set_the_size(tmp_path):
    checkpoint = measure(tmp_path, {"step-1.pt": 900, "step-2.pt": 1000, "step-3.pt": 10, "train.log": 5000})
    assert (checkpoint.size, checkpoint.measured_from) == (1000, str(tmp_path / "step-2.pt"))


def test_a_checkpoint_folder_counts_as_one_with_all_its_files(tmp_path):
    files = {"model.safetensors": 300, "optimizer.pt": 600, "trainer_state.json": 100}
    checkpoint = measure(tmp_path, {f"checkpoint-5/{name}": size for name, size in files.items()})
    assert (checkpoint.size, checkpoint.largest_file, checkpoint.files) == (1000, 600, 4)


def test_a_given_size_wins_and_smaller_old_checkpoints_free_only_their_own_room(tmp_path):
    checkpoint = measure(tmp_path, {"step-1.pt": 100}, checkpoint_size=1000)
    assert (checkpoint.size, checkpoint.measured_from, checkpoint.bytes_to_keep(2)) == (1000, None, 2900)


def test_empty_files_say_nothing_of_the_size(tmp_path):
    assert measure(tmp_path, {"step-1.pt": 0}) is None
