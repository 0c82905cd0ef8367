import os

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from etl.engine.exchange import Exchange, reduce_by_key, reduce_values
from etl.engine.tasks import MAX_TASK_BYTES, Stage, count_tasks, group_items, run_tasks
from safro.errors import LogFormatError

USERS = pa.schema({"user_id": pa.string()})
EXCHANGE = Exchange({"left": USERS, "right": USERS, "unused": USERS}, "user_id")


def test_shuffle_delivers_all_rows_of_a_key_to_one_partition(spark):
    def generate_tables(offset):
        user_ids = [f"u{index % 7}" for index in range(offset, offset + 20)]
        yield "left", pa.table({"user_id": user_ids})
        yield "right", pa.table({"user_id": user_ids[:7], "undeclared": range(7)})

    def list_users(tables):
        return {name: rows["user_id"].to_pylist() for name, rows in tables.items()}

    source = Stage.from_items(spark, [0, 20]).flat_map(generate_tables)
    partitions = EXCHANGE.shuffle([source], 3).map(list_users).collect()
    assert len(partitions) > 1
    assert sum(len(partition["left"]) for partition in partitions) == 40
    assert sum(len(set(partition["left"])) for partition in partitions) == 7
    assert all(set(partition["left"]) == set(partition["right"]) for partition in partitions)
    assert all(partition["unused"] == [] for partition in partitions)


def test_shuffle_refuses_a_table_with_another_schema(spark):
    source = Stage.from_items(spark, [("left", pa.table({"user_id": [1]}))])
    with pytest.raises(Exception, match="The exchange declares left"):
        EXCHANGE.shuffle([source], 1).collect()


@settings(max_examples=4)
@given(st.lists(st.lists(st.tuples(st.integers(0, 3), st.integers()), max_size=5), max_size=3))
def test_reduce_by_key_merges_values_in_task_order_off_the_driver(spark, tasks):
    stage = Stage.from_items(spark, tasks).flat_map(iter)
    merged = reduce_by_key(stage, lambda _, values: (list(values), os.getpid()))
    expected = {}
    for key, value in (pair for task in tasks for pair in task):
        expected.setdefault(key, []).append(value)
    assert {key: values for key, (values, _) in merged.items()} == expected
    assert os.getpid() not in {process_id for _, process_id in merged.values()}


def test_reduce_values_raises_the_input_error_of_a_task(spark):
    def refuse_negative(value):
        if value < 0:
            raise LogFormatError("negative")
        return value

    with pytest.raises(LogFormatError):
        reduce_values(Stage.from_items(spark, [1, -1]).map(refuse_negative), sum)


def test_count_tasks_fills_whole_waves_of_the_cores(spark):
    assert [count_tasks(spark, n * MAX_TASK_BYTES) for n in (0, 1, 3)] == [1, 2, 4]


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
