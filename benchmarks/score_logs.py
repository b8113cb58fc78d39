"""Score `explain` on a folder of labelled logs.

The folder holds ID.log files and cases.jsonl, whose lines give each `id`, its `cause` (`none` for an ordinary bug or a
run that succeeded) and the other causes to `accept`. The answer is the first error that is likely or certain.
"""

import argparse
import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.diagnosis.shapes import SHAPES
from torchward.diagnosis.reader import LogReader
from torchward.findings import root_cause


def answer(data):
    reader = LogReader("log")
    reader.feed(data)
    finding = root_cause(reader.finish().findings)
    return finding.cause if finding else "none"


def score(cases, logs, title):
    """Print each miss and the totals. Returns the share that was right, and the number of false alarms."""
    answers = {case["id"]: answer(logs[case["id"]]) for case in cases}
    misses = [case for case in cases if answers[case["id"]] not in (case["cause"], *case["accept"])]
    false_alarms = sum(case["cause"] == "none" for case in misses)
    right, harmless = len(cases) - len(misses), sum(case["cause"] == "none" for case in cases)
    print(f"{title:<20}{right} of {len(cases)} ({right / len(cases):.1%}), {false_alarms} false alarms in {harmless}")
    for case in misses:
        print(f"    {case['id']}: {case['cause']}, but the answer was {answers[case['id']]}")
    return right / len(cases), false_alarms


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--min-score", type=float, default=0.0, help="fail below this share of right answers")
    parser.add_argument("--max-false-alarms", type=int, default=sys.maxsize, help="fail above this many")
    parser.add_argument("--shapes", action="store_true", help="also report the score with each log in other shapes")
    options = parser.parse_args()

    cases = [json.loads(line) for line in (options.folder / "cases.jsonl").read_text("utf-8").splitlines() if line]
    logs = {case["id"]: (options.folder / f"{case['id']}.log").read_bytes() for case in cases}
    share, false_alarms = score(cases, logs, "as given")
    for name, shape in SHAPES.items() if options.shapes else ():
        score(cases, {key: shape(data.decode(errors="replace")) for key, data in logs.items()}, name)
    if share < options.min_score or false_alarms > options.max_false_alarms:
        sys.exit("The score is below the bar.")


if __name__ == "__main__":
    main()
