"""The labels in DuckDB: python -m benchmarks.labelling.plain_duckdb LOG OUT THROUGH."""

import sys
from pathlib import Path

import duckdb
import pyarrow as pa
from pyspark import SparkFiles

from etl.labels.relatedness.cache import prepare_vectors
from etl.labels.relatedness.rule import Relatedness
from etl.settings import LabelSettings

SEARCHES = r"""
CREATE TABLE searches AS
WITH requests AS (
    SELECT user_id, ts, ts::DATE AS day, query, epoch_us(ts) AS us,
        lower(trim(regexp_replace(query, '\s+', ' ', 'g'))) AS text
    FROM read_parquet($log) WHERE ts::DATE <= $through::DATE
), submitted AS (
    FROM requests WINDOW w AS (PARTITION BY user_id ORDER BY us, text)
    QUALIFY (starts_with(lead(text) OVER w, text) AND lead(text) OVER w <> text
        AND lead(us) OVER w - us <= 1e6) IS NOT TRUE
), firsts AS (
    SELECT *, lag(us) OVER w AS previous_us FROM submitted
    WINDOW w AS (PARTITION BY user_id ORDER BY us, text)
    QUALIFY (lag(text) OVER w = text AND us - lag(us) OVER w <= 1800e6) IS NOT TRUE
)
SELECT *, (lead(us) OVER w - us) / 1e6 AS next_s, lead(day) OVER w AS next_day,
    if(lead(us) OVER w - lead(previous_us) OVER w <= 300e6, lead(text) OVER w, NULL) AS quick_text
FROM firsts WINDOW w AS (PARTITION BY user_id ORDER BY us, text)
"""
LABELS = """
WITH days AS (SELECT DISTINCT user_id, day FROM searches),
own AS (
    SELECT d.user_id, d.day, quantile_cont(next_s, 0.6) AS own_s
    FROM days d JOIN searches s
        ON s.user_id = d.user_id AND s.day >= d.day - 28 AND next_day < d.day
    GROUP BY ALL HAVING count(*) >= 5
), population AS (
    SELECT day, median(round(own_s)) AS usual FROM own GROUP BY day HAVING count(*) >= 20
)
SELECT s.user_id, ts, s.day, query,
    if(next_day <= s.day + 7, next_s, NULL) AS gap_s,
    greatest(coalesce(own_s, usual, 3600), 1) AS baseline_s,
    coalesce(related, false) AS reformulated,
    if(s.day < $through::DATE, tomorrow.day IS NOT NULL, NULL) AS retained,
    (NOT reformulated)::INT * (coalesce(exp(-gap_s / baseline_s), 0) + retained::INT) / 2
        AS satisfaction
FROM searches s
LEFT JOIN relatedness ON relatedness.row = s.rowid
LEFT JOIN own ON own.user_id = s.user_id AND own.day = s.day
LEFT JOIN population ON population.day = s.day
LEFT JOIN days tomorrow ON tomorrow.user_id = s.user_id AND tomorrow.day = s.day + 1
"""

if __name__ == "__main__":
    log, output_directory, through = sys.argv[1:]
    vectors, fingerprint = prepare_vectors(LabelSettings().model)
    SparkFiles.get = lambda name: str(vectors)  # there is no Spark here to ship the file
    rule = Relatedness(LabelSettings(), fingerprint, vectors.name)

    duckdb.execute("SET TimeZone = 'UTC'")
    duckdb.execute(SEARCHES, {"log": f"{log}/*.parquet", "through": through})
    quick = "SELECT rowid, text, quick_text FROM searches WHERE quick_text IS NOT NULL"
    row, first, second = (c.combine_chunks() for c in duckdb.sql(quick).to_arrow_table().columns)
    duckdb.register(
        "relatedness", pa.table({"row": row, "related": rule.mark_related(first, second)})
    )
    Path(output_directory, "labels").mkdir(parents=True)
    duckdb.sql(LABELS, params={"through": through}).write_parquet(
        f"{output_directory}/labels/all.parquet"
    )
