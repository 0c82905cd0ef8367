import pytest
from pyspark.sql import functions as F

from safro.errors import LogFormatError, TransientError
from safro_cli.failures import classify_failure

ROW_VALUE = "private query"


def classify_call(function):
    try:
        function()
    except Exception as error:
        return classify_failure(error)
    pytest.fail("the call did not raise")


def classify_task_error(spark, error):
    def raise_error(_):
        raise error

    return classify_call(spark.range(0, 1, 1, 1).mapInArrow(raise_error, "id long").collect)


def test_task_error_reports_type_and_location_without_message(spark):
    message, exit_code = classify_task_error(spark, KeyError(ROW_VALUE))
    assert (exit_code, ROW_VALUE in message) == (1, False)
    assert "KeyError at" in message and "test_failures.py" in message


@pytest.mark.parametrize(
    ("error", "exit_code"), [(LogFormatError("a.csv:\n  line 2"), 2), (TransientError("503"), 1)]
)
def test_safro_error_in_task_keeps_message_and_exit_code(spark, error, exit_code):
    assert classify_task_error(spark, error) == (str(error), exit_code)


def test_jvm_error_reports_condition_without_row(spark):
    rows = spark.range(1).select(F.lit(ROW_VALUE).alias("query"))
    message, _ = classify_call(rows.select(F.col("query").cast("int")).collect)
    assert ("CAST_INVALID_INPUT" in message, ROW_VALUE in message) == (True, False)
    assert "qeury" in classify_call(lambda: rows.select("qeury").collect()).message


def test_outage_wrapped_in_input_error_exits_1():
    def read_file():
        try:
            raise OSError("AWS Error SERVICE_UNAVAILABLE during GetObject operation")
        except OSError:
            raise LogFormatError("Cannot read a.csv.") from None

    assert classify_call(read_file).exit_code == 1


def test_unexpected_driver_error_keeps_traceback():
    assert classify_failure(KeyError("bug")) is None
