"""LightGBM: regress the target on the request and the list, then choose the best action."""

from collections import Counter
from collections.abc import Iterator
from functools import partial

import lightgbm
import numpy as np
from scipy import sparse

from benchmarks.peers.features import LoggedSearches, RankedRequests

_MIN_TOKEN_COUNT = 30
_GRID = [
    {"num_leaves": leaves, "min_data_in_leaf": min_rows, "extra_trees": has_random_splits}
    for leaves, min_rows, has_random_splits in [
        (8, 100, False),
        (32, 300, False),
        (16, 50, True),
        (48, 100, True),
    ]
]
_FIXED = {"objective": "l2", "learning_rate": 0.08, "max_bin": 31, "num_threads": 1, "verbose": -1}


def iter_policies(log: LoggedSearches) -> Iterator:
    """Yield, for each configuration, a function from RankedRequests to action indices."""
    counts = Counter(token for tokens in log.tokens for token in tokens)
    frequent = [token for token, count in counts.items() if count >= _MIN_TOKEN_COUNT]
    vocabulary = {token: index for index, token in enumerate(frequent)}
    rows = _encode_rows(vocabulary, log.tokens, log.list_features[:, None])
    for parameters in _GRID:
        train, validation = (
            lightgbm.Dataset(rows[mask], log.targets[mask])
            for mask in (~log.is_validation, log.is_validation)
        )
        stopping = lightgbm.early_stopping(30, verbose=False)
        model = lightgbm.train(_FIXED | parameters, train, 400, [validation], callbacks=[stopping])
        yield partial(_choose_actions, model, vocabulary)


def _choose_actions(model, vocabulary, requests: RankedRequests) -> np.ndarray:
    predictions = model.predict(_encode_rows(vocabulary, *requests), num_threads=1)
    return predictions.reshape(len(requests.tokens), -1).argmax(axis=1)


def _encode_rows(vocabulary, token_lists, list_features) -> sparse.csr_matrix:
    """Return one row for each list of `list_features` [b, a, m]."""
    request_count, list_count, width = list_features.shape
    cells = [
        (row, vocabulary[token])
        for row, tokens in enumerate(token_lists)
        for token in set(tokens) & vocabulary.keys()
    ]
    shape = (request_count, len(vocabulary))
    words = sparse.csr_matrix((np.ones(len(cells), np.float32), np.transpose(cells)), shape)
    repeated = words[np.arange(request_count).repeat(list_count)]
    return sparse.hstack([sparse.csr_matrix(list_features.reshape(-1, width)), repeated], "csr")
