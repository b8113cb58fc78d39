"""Example logs, written for these tests: examples/CAUSE.txt holds one cause's, parted by lines of `8<`."""

from pathlib import Path

EXAMPLES = {
    path.stem: path.read_text("utf-8").removesuffix("\n").split("\n8<\n")
    for path in sorted(Path(__file__).with_name("examples").glob("*.txt"))
}
