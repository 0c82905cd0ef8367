"""`safro study` and `safro experiment`, against the release: `python -m benchmarks.evidence`."""

import tempfile
from datetime import timedelta
from pathlib import Path

from benchmarks.commands import export_arms
from benchmarks.labelling.synthetic import DAYS, FIRST_DAY, write_log
from benchmarks.timing import print_ratio, time_release, time_safro

ROW_COUNT = 2_000_000


def main():
    with tempfile.TemporaryDirectory() as directory:
        log = write_log(Path(directory, "log"), ROW_COUNT, DAYS, seed=3)
        arms, lake = export_arms(Path(directory, "arms.csv"), log), Path(directory, "lake")
        time_release("label", log, "--lake", lake)
        for command in (("study",), ("experiment", arms, "--start", FIRST_DAY + timedelta(days=7))):
            timing = time_safro(*command, "--lake", lake)
            print_ratio(command[0], timing, "release", time_release(*command, "--lake", lake))


if __name__ == "__main__":
    main()
