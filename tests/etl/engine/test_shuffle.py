from functools import partial

import pyarrow as pa
import pytest

from etl.engine.tasks import group_items, run_tasks, shuffle_tables
from safro.errors import LogFormatError


def test_shuffle_delivers_all_rows_of_a_key_to_one_partition(spark):
    def generate_tables(offset):
        user_ids = [f"u{index % 7}" for index in range(offset, offset + 20)]
        yield "left", pa.table({"user_id": user_ids})
        yield "right", pa.table({"user_id": user_ids[:7], "value": range(7)})

    def list_users(tables):
        return {name: rows["user_id"].to_pylist() for name, rows in tables.items()}

    sources = [partial(generate_tables, offset) for offset in (0, 20)]
    partitions = shuffle_tables(spark, sources, "user_id", 3, list_users)
    assert len(partitions) > 1
    assert sum(len(partition["left"]) for partition in partitions) == 40
    assert sum(len(set(partition["left"])) for partition in partitions) == 7
    assert all(set(partition["left"]) == set(partition["right"]) for partition in partitions)


def test_run_tasks_preserves_order_and_input_errors(spark):
    def double_value(value):
        if value < 0:
            raise LogFormatError("negative")
        return 2 * value

    assert run_tasks(spark, double_value, [3, 1, 2]) == [6, 2, 4]
    with pytest.raises(LogFormatError):
        run_tasks(spark, double_value, [-1])


def test_group_items_balances_consecutive_items():
    assert group_items("abcde", [4, 1, 1, 1, 1], 2) == [["a"], ["b", "c", "d", "e"]]
    assert group_items("ab", [0, 0], 3) == [["a", "b"]]
