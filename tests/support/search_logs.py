"""Query logs whose truth is known by construction, for the study and the A/B readout."""

from datetime import timedelta

import numpy as np
import pandas as pd

START = pd.Timestamp("2026-01-05", tz="UTC")


def get_day(number):
    return (START + timedelta(days=number)).date()


def generate_poisson_log(rates, rng):
    """From searches a day [users, days]. No two queries are related."""
    counts = rng.poisson(rates)
    user, days = (np.repeat(index.ravel(), counts.ravel()) for index in np.indices(counts.shape))
    letters = rng.integers(ord("a"), ord("z") + 1, (len(user), 12), dtype=np.uint8)
    return pd.DataFrame(
        {
            "user_id": pd.Series(user).map("{:05d}".format),
            "ts": START
            + pd.to_timedelta(((days + rng.random(len(user))) * 86_400).astype(int), "s"),
            "query": letters.view("S12").ravel().astype(str),
        }
    )


def create_labelled_lake(cli, directory, log, days, *options):
    log.to_parquet(directory / "log.parquet", coerce_timestamps="us")
    lake = directory / "lake"
    result = cli(
        *("label", directory / "log.parquet", "--lake", lake, "--through", get_day(days - 1)),
        *("--set", "labels.related=lexical", *options),
    )
    assert result.code == 0, result.stderr
    return lake
