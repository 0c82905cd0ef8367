"""The accuracy and the cost of each `labels.related` rule, on public query pairs.

Usage: python -m benchmarks.relatedness DIRECTORY (with excite.log, oppo-pairs.tsv and wands/)

It reports half of the Excite users and OPPO pairs. The CJK weights were fitted to the other half.
"""

import sys
import time
import zlib
from datetime import datetime
from itertools import combinations, pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from etl.engine.session import start_spark
from etl.labels.relatedness import prepare_relatedness
from etl.labels.relatedness.rule import Relatedness
from etl.labels.relatedness.settings import RelatednessSettings
from etl.settings import SparkSettings
from safro.text import normalize_query

type Pairs = list[tuple[str, str]]


def is_held_out(key: str) -> bool:
    return zlib.crc32(key.encode()) % 2 == 1


def read_excite_pairs(directory: Path) -> tuple[Pairs, Pairs]:
    """Return users' consecutive different queries at most 300 s apart: related, and unrelated."""
    label_lines = Path(__file__).with_name("excite_unrelated.txt").read_text().splitlines()
    unrelated_lines = {int(n) for line in label_lines if line[0] != "#" for n in line.split()}
    lines = (directory / "excite.log").read_text(errors="replace").splitlines()
    requests = sorted(
        (user, datetime.strptime(clock, "%y%m%d%H%M%S"), normalize_query(query), number)
        for number, (user, clock, query) in enumerate((line.split("\t") for line in lines), 1)
        if normalize_query(query) and is_held_out(user)
    )
    related: Pairs = []
    unrelated: Pairs = []
    for (user, start, first, _), (next_user, end, second, number) in pairwise(requests):
        if user == next_user and first != second and (end - start).total_seconds() <= 300:
            (unrelated if number in unrelated_lines else related).append((first, second))
    return related, unrelated


def read_oppo_pairs(directory: Path) -> Pairs:
    """Return the Chinese pairs that their publisher labelled as synonymous."""
    rows = (line.split("\t") for line in (directory / "oppo-pairs.tsv").read_text().splitlines())
    pairs = [(normalize_query(a), normalize_query(b)) for a, b, label in rows if label == "1"]
    return [pair for pair in pairs if is_held_out(pair[0])]


def read_wands_pairs(directory: Path) -> Pairs:
    """Return the pairs of one shop's queries that belong to different product classes."""
    path = directory / "wands" / "judgements.parquet"
    rows = pd.read_parquet(path, columns=["query", "query_class"]).drop_duplicates().to_numpy()
    return [
        (normalize_query(first), normalize_query(second))
        for (first, first_class), (second, second_class) in combinations(rows, 2)
        if first_class != second_class
    ]


def shuffle_pairs(pairs: Pairs, count: int) -> Pairs:
    draws = np.random.default_rng(0).integers(len(pairs), size=(count, 2))
    return [(pairs[i][0], pairs[j][1]) for i, j in draws if i != j and pairs[i][0] != pairs[j][1]]


def compute_related_share(rule: Relatedness, pairs: Pairs) -> float:
    return float(rule.mark_related(*map(pa.array, zip(*pairs, strict=True))).mean())


def main(directory: Path) -> None:
    spark = start_spark(SparkSettings(master="local[1]"), [])
    (related, unrelated), chinese = read_excite_pairs(directory), read_oppo_pairs(directory)
    shop, random_chinese = read_wands_pairs(directory), shuffle_pairs(chinese, 20_000)
    print(f"English: {len(related)} related, {len(unrelated)} not. Chinese: {len(chinese)} related")
    for name in ("always", "lexical", "semantic"):
        rule = prepare_relatedness(spark, RelatednessSettings(related=name))
        recall = compute_related_share(rule, related)
        specificity = 1 - compute_related_share(rule, unrelated)
        true_positives, false_positives = recall * len(related), (1 - specificity) * len(unrelated)
        f1 = 2 * true_positives / (true_positives + false_positives + len(related))
        started = time.process_time()
        shop_share = compute_related_share(rule, shop)
        microseconds = (time.process_time() - started) / len(shop) * 1e6
        print(
            f"{name}: recall {recall:.3f}, specificity {specificity:.3f}, F1 {f1:.3f}, balanced "
            f"accuracy {(recall + specificity) / 2:.3f}, shop pairs {shop_share:.3f}; Chinese "
            f"recall {compute_related_share(rule, chinese):.3f}, shuffled "
            f"{compute_related_share(rule, random_chinese):.3f}; {microseconds:.1f} CPU µs a pair"
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
