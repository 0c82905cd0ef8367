"""The Spark baselines: python -m benchmarks.labelling.plain_spark BASELINE LOG OUT THROUGH.

They run in the session that SaFRO configures and use its relatedness rule, so that only the design
differs. They skip NFKC and thin days, which the benchmark's log does not need.
"""

import sys

import pyarrow as pa
from pyspark.sql import Window
from pyspark.sql import functions as F

from etl.engine.session import start_spark
from etl.labels.relatedness import prepare_relatedness
from etl.schemas import EVENTS, LABELS, REJECTS, SEARCHES, USER_DAYS
from etl.settings import LabelSettings, SparkSettings


def find_searches(events):
    in_order = Window.partitionBy("user_id").orderBy("us", "text")
    text = F.lower(F.trim(F.regexp_replace("query", r"\s+", " ")))
    requests = events.select(
        "user_id", "ts", "day", "query", F.unix_micros("ts").alias("us"), text.alias("text")
    )
    next_text, pause = F.lead("text").over(in_order), F.lead("us").over(in_order) - F.col("us")
    keystroke = next_text.startswith(F.col("text")) & (next_text != F.col("text")) & (pause <= 1e6)
    submitted = requests.withColumn("keystroke", keystroke).where("keystroke IS NOT TRUE")
    since = F.col("us") - F.lag("us").over(in_order)
    repeat = (F.lag("text").over(in_order) == F.col("text")) & (since <= 1800e6)
    marked = submitted.withColumns({"repeat": repeat, "previous_us": F.lag("us").over(in_order)})
    return marked.where("repeat IS NOT TRUE").withColumns(
        {
            "search_id": F.concat_ws("-", F.hex("us"), F.hex(F.xxhash64("user_id", "query"))),
            "last_ts": F.timestamp_micros(F.coalesce(F.lead("previous_us").over(in_order), "us")),
            "next_s": (F.lead("us").over(in_order) - F.col("us")) / 1e6,
            "next_day": F.lead("day").over(in_order),
            "next_typed": F.lead("query").over(in_order),
            "next_text": F.lead("text").over(in_order),
        }
    )


def find_user_days(searches):
    same_day = F.when(F.col("next_day") == F.col("day"), F.log1p("next_s")).otherwise(0.0)
    days = searches.groupBy("user_id", "day").agg(
        F.count("*").cast("int").alias("searches"),
        F.count_if(F.col("reformulated") & (F.col("next_day") == F.col("day"))).alias("follow_ups"),
        F.sum(same_day).alias("log_gap_sum"),
    )
    gaps = searches.select("user_id", F.col("day").alias("from_day"), "next_day", "next_s")
    in_window = days.join(gaps, "user_id").where("from_day >= day - 28 AND next_day < day")
    own = in_window.groupBy("user_id", "day").agg(
        F.when(F.count("*") >= 5, F.percentile("next_s", 0.6)).alias("own_baseline_s")
    )
    next_day = F.lead("day").over(Window.partitionBy("user_id").orderBy("day"))
    return days.join(own, ["user_id", "day"], "left").withColumns(
        {
            "returned": F.coalesce(next_day == F.col("day") + 1, F.lit(False)),
            "automated": F.col("searches") > 1000,
        }
    )


def compute_labels(spark, events, through):
    rule = prepare_relatedness(spark, LabelSettings())

    @F.arrow_udf("boolean")
    def mark_related(first: pa.Array, second: pa.Array) -> pa.Array:
        result = pa.repeat(False, len(first))
        has_next = second.is_valid()
        is_related = rule.mark_related(first.filter(has_next), second.filter(has_next))
        return pa.compute.replace_with_mask(result, has_next, pa.array(is_related))

    searches = find_searches(events.where(F.col("day") <= through))
    pause = F.col("next_s") - (F.unix_micros("last_ts") - F.col("us")) / 1e6
    searches = searches.withColumn("quick", F.coalesce(F.round(pause, 6) <= 300, F.lit(False)))
    is_related = mark_related("text", F.when(F.col("quick"), F.col("next_text")))
    searches = searches.withColumn("reformulated", is_related).cache()
    user_days = find_user_days(searches).cache()
    population = user_days.groupBy("day").agg(
        F.when(F.count("own_baseline_s") >= 20, F.median(F.round("own_baseline_s"))).alias("usual")
    )
    labels = searches.join(user_days, ["user_id", "day"]).join(F.broadcast(population), "day")
    columns = {
        "gap_s": "if(next_day <= day + 7, next_s, NULL)",
        "normalized_query": "text",
        "next_query": "if(next_day <= day + 7, next_typed, NULL)",
        "baseline_s": "greatest(coalesce(own_baseline_s, usual, 3600), 1)",
        "baseline_source": "nvl2(own_baseline_s, 'user', nvl2(usual, 'population', 'default'))",
        "quick_switch": "quick AND NOT reformulated",
        "retained": f"if(day < DATE '{through}', returned, NULL)",
        "final": f"day + 7 <= DATE '{through}'",
    }
    labels = labels.withColumns({name: F.expr(sql) for name, sql in columns.items()})
    formula = "int(NOT reformulated) * (coalesce(exp(-gap_s / baseline_s), 0) + int(retained)) / 2"
    return searches, user_days, labels.withColumn("satisfaction", F.expr(formula))


def select_columns(rows, table):
    """Return the table's columns, null where `rows` has none."""
    return rows.selectExpr(
        *(
            f"CAST({n if n in rows.columns else 'NULL'} AS {sql_type}) {n}"
            for n, sql_type in table.columns.items()
        )
    )


def write_delta(rows, table, output_directory):
    select_columns(rows, table).write.format("delta").partitionBy("day").save(
        f"{output_directory}/{table.name}"
    )


def validate_tables(tables):
    import great_expectations as gx
    import great_expectations.expectations as gxe

    source = gx.get_context(mode="ephemeral").data_sources.add_spark("lake")
    for table, rows in tables:
        suite = [
            gxe.ExpectTableRowCountToBeBetween(min_value=1),
            gxe.ExpectCompoundColumnsToBeUnique(column_list=list(table.key)),
            *(gxe.ExpectColumnValuesToNotBeNull(column=c) for c in ("user_id", "day")),
        ]
        if table is LABELS:
            suite += [
                gxe.ExpectColumnValuesToBeBetween(column="satisfaction", min_value=0, max_value=1),
                gxe.ExpectColumnValuesToBeBetween(column="gap_s", min_value=0),
                gxe.ExpectColumnValuesToBeBetween(column="baseline_s", min_value=1),
            ]
        definition = source.add_dataframe_asset(table.name).add_batch_definition_whole_dataframe(
            "all"
        )
        batch = definition.get_batch({"dataframe": select_columns(rows, table)})
        assert batch.validate(gx.ExpectationSuite(table.name, expectations=suite)).success


def write_labels(spark, events, output_directory, through):
    select_columns(compute_labels(spark, events, through)[2], LABELS).write.parquet(
        f"{output_directory}/labels"
    )


def write_all_tables(spark, events, output_directory, through):
    events = events.dropDuplicates(["user_id", "ts", "query"]).cache()
    tables = [
        (EVENTS, events),
        *zip((SEARCHES, USER_DAYS, LABELS), compute_labels(spark, events, through), strict=True),
    ]
    validate_tables(tables)
    for table, rows in [*tables, (REJECTS, events.where("false"))]:
        write_delta(rows, table, output_directory)


if __name__ == "__main__":
    baseline, log, output_directory, through = sys.argv[1:]
    spark = start_spark(SparkSettings(), [])
    derived = {"day": F.to_date("ts"), "row_hash": F.xxhash64("user_id", "query")}
    events = spark.read.parquet(log).withColumns(derived)
    {"labels_only": write_labels, "all_tables": write_all_tables}[baseline](
        spark, events, output_directory, through
    )
