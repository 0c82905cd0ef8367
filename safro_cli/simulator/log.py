"""Writing simulated rounds as a search log: nested Parquet, one file a day, no hidden truth."""

from collections.abc import Iterable
from datetime import date, timedelta
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from safro.lake import storage
from safro_cli.simulator.sessions import DAY_S, Round

START = date(2025, 3, 3)
_ITEM_IDS = pa.array([f"v{number:05d}" for number in range(50_000)])


def format_user_id(user: int) -> str:
    """Return the logged id of the user with this index."""
    return f"u{user:07d}"


def format_search_ids(round_: Round) -> list[str]:
    """Return the logged id of each search."""
    pairs = zip(round_.requests.user.tolist(), round_.second.astype(int).tolist(), strict=True)
    return [f"{format_user_id(user)}-{round_.requests.day}-{second}" for user, second in pairs]


def write_log(rounds: Iterable[Round], output_directory: str, start: date = START) -> int:
    """Write <output_directory>/<day>.parquet, and return the number of searches."""
    search_count, rng = 0, np.random.default_rng(0)
    for day, day_rounds in groupby(rounds, key=lambda round_: round_.requests.day):
        tables = [_build_table(round_, start, rng) for round_ in day_rounds]
        table = pa.concat_tables(tables, promote_options="default")
        sink = pa.BufferOutputStream()
        pq.write_table(table, sink, use_dictionary=False)
        name = f"{start + timedelta(days=day)}.parquet"
        storage.write_bytes(storage.join_path(output_directory, name), sink.getvalue())
        search_count += len(table)
    return search_count


def _build_table(round_: Round, start: date, rng: np.random.Generator) -> pa.Table:
    requests, decisions = round_.requests, round_.decisions
    epoch_day = (start - date(1970, 1, 1)).days + requests.day
    milliseconds = ((epoch_day * DAY_S + round_.second) * 1000).astype(np.int64)
    contexts = requests.contexts
    return pa.table(
        {
            "search_id": format_search_ids(round_),
            "user_id": [format_user_id(user) for user in requests.user.tolist()],
            "ts": pa.array(milliseconds, pa.timestamp("ms", "UTC")),
            "query": requests.queries,
            **{f"context_{name}": [context[name] for context in contexts] for name in contexts[0]},
            **_build_weight_columns(round_),
            "propensity": decisions.propensities,
            **({"model": decisions.models} if decisions.rollout else {}),
            **({"rollout": [decisions.rollout] * len(contexts)} if decisions.rollout else {}),
            "results": _build_results(round_, rng),
        }
    )


def _build_weight_columns(round_: Round) -> dict[str, list[Any]]:
    """Return `weights`, with `objectives` unless every model has the simulator's."""
    decisions = round_.decisions
    if set(decisions.model_objectives.values()) <= {round_.objectives}:
        return {"weights": decisions.weights.tolist()}
    objectives = [decisions.model_objectives[model] for model in decisions.models or ()]
    weights = [
        [row[decisions.objectives.index(name)] for name in names]
        for row, names in zip(decisions.weights.tolist(), objectives, strict=True)
    ]
    return {"weights": weights, "objectives": objectives}


def _build_results(round_: Round, rng: np.random.Generator) -> pa.Array:
    """Return a list per search: its candidates, then its pinned ad if it has one."""
    requests = round_.requests
    request_count, ad_index = requests.utility.shape
    is_present = np.ones((request_count, ad_index + 1), bool)
    is_present[:, ad_index] = requests.ad_position > 0
    shown = np.pad(round_.shown, [(0, 0), (0, 1)], constant_values=ad_index)

    def scatter_shown(values: np.ndarray, dtype: type) -> pa.Array:
        scattered: np.ndarray = np.full(is_present.shape, -1, dtype)
        np.put_along_axis(scattered, shown, values, axis=1)
        return pa.array(scattered[is_present], mask=scattered[is_present] < 0)

    first_item = rng.integers(len(_ITEM_IDS) - ad_index, size=(request_count, 1))
    scores = np.pad(requests.scores, [(0, 0), (0, 1), (0, 0)], constant_values=np.nan)[is_present]
    positions = np.column_stack([requests.positions, requests.ad_position])
    columns = {
        "item_id": _ITEM_IDS.take((first_item + np.arange(ad_index + 1))[is_present]),
        "position": scatter_shown(positions, np.int32),
        **{
            f"score_{name}": pa.array(scores[:, index], from_pandas=True)
            for index, name in enumerate(round_.objectives)
        },
        **{name: scatter_shown(values, np.float32) for name, values in round_.feedback.items()},
    }
    offsets = np.append(0, is_present.sum(axis=1).cumsum()).astype(np.int32)
    results = pa.StructArray.from_arrays(list(columns.values()), list(columns))
    return pa.ListArray.from_arrays(offsets, results)
