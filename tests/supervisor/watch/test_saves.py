"""Jobs that save in many ways, on a disk that is only a number."""

import random

import pytest

from torchward.supervisor.watch.saves import Save, SaveHistory

SIZE = 1000


class Job:
    """Looks at the disk as `run` does: as a save is reported, which is before the job deletes anything, and later."""

    def __init__(self, room, interval=60.0):
        self.free, self.interval, self.now = round(room * SIZE), interval, 0.0
        self.history, self.files, self.number = SaveHistory(), {}, 0
        self.warned_at = self.outlook = None

    def save(self, path, size=SIZE, reports=1):
        if size > self.free:
            raise OSError
        self.free += self.files.get(path, 0) - size
        self.files[path] = size
        for _ in range(reports):
            self.now += self.interval / 1000
            self.history.add(Save(path, size, self.now - self.interval / 2000, self.now))
            self.look()

    def delete(self, path):
        self.free += self.files.pop(path, 0)

    def look(self):
        outlook = self.history.observe(self.free, self.now)
        if outlook and self.warned_at is None:
            self.warned_at, self.outlook = self.number, outlook

    def run(self, step, steps=300):
        """Returns the number of the checkpoint that did not fit, if there was one."""
        for self.number in range(1, steps + 1):
            try:
                step(self, self.number)
            except OSError:
                return self.number
            for _ in range(4 if self.interval > 0.2 else 0):
                self.now += self.interval / 5
                self.look()
            self.now += self.interval / (5 if self.interval > 0.2 else 1)
        return None


def one_file(job, number):
    job.save(f"/d/model_{number}.pt")


def model_and_optimizer(job, number):
    job.save(f"/d/epoch={number}-loss={1 / number:.2f}/model.pt", 300)
    job.save(f"/d/epoch={number}-loss={1 / number:.2f}/optim.pt", 700)


def a_file_for_each_rank(job, number):
    for rank in range(8):
        job.save(f"/d/step{number}_rank{rank}.pt", SIZE // 8)


def a_folder_that_each_rank_reports(job, number):
    job.save(f"/d/step-{number}", reports=1)
    for _ in range(3):
        job.history.add(Save(f"/d/step-{number}", SIZE, job.now, job.now + 0.01))


def renamed_from_one_name(job, number):
    job.save("/d/tmp.pt")
    job.files[f"/d/{number}.pt"] = job.files.pop("/d/tmp.pt")


@pytest.mark.parametrize("room", [6.2, 9.5, 40.9])
@pytest.mark.parametrize(
    "step",
    [one_file, model_and_optimizer, a_file_for_each_rank, a_folder_that_each_rank_reports, renamed_from_one_name],
)
def test_a_job_that_keeps_everything_is_told_truly_while_two_more_fit(step, room):
    job = Job(room)
    failed_at = job.run(step)
    assert job.outlook.fits == failed_at - job.warned_at - 1 >= 2
    assert job.outlook.step == SIZE
    assert job.outlook.seconds == pytest.approx(60, rel=0.05)


@pytest.mark.parametrize("room", [3.5, 4.5, 5.5])
def test_on_a_disk_for_very_few_the_warning_comes_two_saves_before_the_failure(room):
    job = Job(room)
    assert job.run(one_file) - job.warned_at == 2


def test_saves_too_close_to_look_between_are_still_warned_two_ahead():
    job = Job(10.5, interval=0.05)
    assert job.run(one_file) - job.warned_at == 2


def test_a_job_that_keeps_one_checkpoint_in_ten_is_warned_of_those():
    def step(job, number):
        job.save("/d/last.pt")
        if number % 10 == 0:
            job.save(f"/d/model_{number}.pt")

    job = Job(9.5)
    assert job.run(step) - job.warned_at >= 10


@pytest.mark.parametrize("interval", [1.0, 3600.0])
@pytest.mark.parametrize(("keep", "room"), [(1, 3.1), (2, 4.1), (3, 5.1), (5, 8.1), (10, 13.1), (50, 61.1)])
def test_a_job_that_rotates_is_not_warned(keep, room, interval):
    def step(job, number):
        one_file(job, number)
        job.delete(f"/d/model_{number - keep}.pt")
        job.free -= 0.01  # Its log.

    job = Job(room, interval)
    assert (job.run(step), job.warned_at) == (None, None)


def test_a_job_that_overwrites_its_checkpoint_is_not_warned():
    job = Job(2.1)
    assert (job.run(lambda job, number: job.save("/d/last.pt")), job.warned_at) == (None, None)


def test_one_late_extra_file_or_a_neighbours_noise_is_no_trend():
    noise = random.Random(0)

    def step(job, number):
        one_file(job, number)
        job.delete(f"/d/model_{number - 3}.pt")
        job.save("/d/best.pt", SIZE if number >= 50 else 1)
        job.delete("other")
        job.files["other"] = noise.randrange(300)
        job.free -= job.files["other"]

    job = Job(5.9)
    assert (job.run(step), job.warned_at) == (None, None)


def test_the_next_checkpoint_half_written_is_not_taken_for_growth():
    def step(job, number):
        job.free -= SIZE
        job.look()
        job.free += SIZE
        one_file(job, number)
        job.delete(f"/d/model_{number - 3}.pt")

    job = Job(5.1)
    assert (job.run(step), job.warned_at) == (None, None)
