import time
from concurrent.futures import ThreadPoolExecutor

from etl.engine.progress import get_task_progress
from etl.engine.tasks import Stage
from safro_pipeline.progress import log_step
from training.progress import track_loop


def test_step_describes_its_innermost_loop():
    with log_step("Training") as step:
        with track_loop(20, "batches") as outer:
            outer.done += 5
            with track_loop(1000, "searches"):
                assert "0 of 1,000 searches (0%)" in step.format_line()
            assert "5 of 20 batches (25%)" in step.format_line()
        assert "batches" not in step.format_line()


def test_get_task_progress_follows_a_running_job(spark, tmp_path):
    signal_file = tmp_path / "continue"

    def wait_in_last_task(index):
        while index == 2 and not signal_file.exists():
            time.sleep(0.05)

    job = Stage.from_items(spark, range(3)).map(wait_in_last_task)
    with ThreadPoolExecutor() as pool:
        pool.submit(job.collect)
        deadline = time.monotonic() + 60
        while (actual := get_task_progress()) != (2, 3) and time.monotonic() < deadline:
            time.sleep(0.05)
        signal_file.touch()
    assert actual == (2, 3)
