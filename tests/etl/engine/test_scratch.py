import os
import subprocess
import sys
import tempfile
from pathlib import Path

from etl.engine.scratch import create_scratch_directory

WRITE_AND_CRASH = """
import os, pathlib
from etl.engine.scratch import create_scratch_directory
pathlib.Path(create_scratch_directory(), "shuffle").write_text("crashed")
os._exit(1)
"""


def test_crashed_runs_directory_is_deleted_and_a_running_ones_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    running = Path(create_scratch_directory())
    (running / "shuffle").write_text("running")
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", WRITE_AND_CRASH], env=environment)
    assert len(list(tmp_path.glob("*/shuffle"))) == 2

    create_scratch_directory()
    assert [file.read_text() for file in tmp_path.glob("*/shuffle")] == ["running"]
    assert running.stat().st_mode & 0o777 == 0o700
