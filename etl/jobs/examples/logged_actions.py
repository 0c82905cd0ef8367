"""The weights that ranked each request, in terms of the objectives that training fuses."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from etl.jobs.examples.candidates import select_request_values
from etl.weights import WEIGHT_COLUMNS, group_weights
from safro.lake.manifest import WeightOrders


class AlignedActions(NamedTuple):
    """The result of `select_logged_actions`."""

    weights: np.ndarray  # [requests, objectives]; 0 for an unused objective, NaN if unknown
    has_other_weights: np.ndarray  # bool [requests]: another score had a weight that is not 0
    propensities: np.ndarray  # [requests], NaN if unusable


def select_logged_actions(
    events: pa.Table,
    request_index: np.ndarray,
    request_count: int,
    objectives: Sequence[str],
    weight_orders: WeightOrders,
) -> AlignedActions:
    """Return each request's action. `weight_orders` names the weights that the log does not.

    A policy with another set of objectives never draws the actions of `objectives`, so its
    propensities are dropped: importance weights that included them would average less than 1.
    """
    indices = pa.array(np.arange(events.num_rows), mask=events["weights"].is_null().to_numpy())
    selected_rows, logged = (
        select_request_values(values, events, request_index, request_count)
        for values in (pa.chunked_array([indices]), events["propensity"])
    )
    weights = np.full((request_count, len(objectives)), np.nan)
    has_other_weights = np.zeros(request_count, bool)
    propensities = logged.to_numpy(zero_copy_only=False)
    propensities = np.where((propensities > 0) & (propensities <= 1), propensities, np.nan)
    groups = group_weights(events.select(WEIGHT_COLUMNS).take(selected_rows))
    for logged_names, rows, values in groups:
        if names := logged_names or weight_orders.get(values.shape[1]):
            is_same = np.array([[name == other for other in objectives] for name in names])
            weights[rows] = values @ is_same
            has_other_weights[rows] = values[:, ~is_same.any(axis=1)].any(axis=1)
            if set(names) != set(objectives):
                propensities[rows] = np.nan
    return AlignedActions(weights, has_other_weights, propensities)
