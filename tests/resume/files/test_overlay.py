import pytest

RANDOM_OPERATIONS = """
    import random
    NAMES = ["a", "b", "d", "e", "d/a", "d/b", "e/a", "d/e", "d/e/a"]

    def write(path, mode, text):
        with open(path, mode) as file:
            file.write(text.encode() if "b" in mode else text)

    def operate(rng):
        path, other, text = rng.choice(NAMES), rng.choice(NAMES), f"{rng.random()}\\n"
        operation = rng.choice([
            *(lambda mode=mode: write(path, mode, text) for mode in ("w", "a", "a", "x", "wb", "r+", "ab")),
            *(lambda: os.mkdir(path), lambda: os.makedirs(path, exist_ok=True), lambda: os.rmdir(path)),
            *(lambda: os.remove(path), lambda: shutil.rmtree(path), lambda: os.truncate(path, 3)),
            *(lambda: os.replace(path, other), lambda: os.replace(other, path), lambda: shutil.copyfile(path, other)),
        ])
        try:
            operation()
        except OSError:
            return "failed"

    def seen():
        paths = sorted(set(Path().rglob("*")) - {Path("log")})
        return [(str(path), path.is_dir() or path.read_text()) for path in paths]

    rng = random.Random(os.environ["SEED"])
    os.mkdir("d")
    for step in steps(16, lambda: [operate(rng) for _ in range(12)]):
        rng.seed(f"{os.environ['SEED']} {step}")
        for _ in range(12):
            write("log", "a", f"{step} {operate(rng)} {seen()}\\n")
"""


@pytest.mark.parametrize("seed", [4, 17])
def test_random_operations_have_the_results_that_they_have_on_the_disk(job, seed):
    job.write(RANDOM_OPERATIONS)
    job.environment = {"SEED": str(seed)}
    job.run(snapshot=4, kill=13)
    before = job.everything()
    job.run(refuse=True)
    assert job.everything() == before
    job.run(kill=10)
    job.run()
    resumed, unbroken = job.contents(), job.unbroken()
    assert resumed.pop("log").splitlines() == unbroken.pop("log").splitlines()
    assert resumed == unbroken
