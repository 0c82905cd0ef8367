"""Vowpal Wabbit's contextual bandit, `--cb_adf`, with request-by-list interactions.

Its default estimator, `mtr`, updates on the logged action alone, so an example lists only that
action. A cost is linear in the list's features, so one prediction per feature scores every action.
"""

import tempfile
from collections.abc import Iterator
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
from vowpalwabbit import Workspace

from benchmarks.peers.features import LoggedSearches, RankedRequests

_FIXED = ["--cb_adf", "-q", "sa", "-b", "22", "--quiet"]
_LEARNING_RATES = (0.003, 0.01, 0.03, 0.1)
_MIN_PROPENSITIES = (0.05, 1)  # 1 turns importance weighting off
_PASSES = 3


def iter_policies(log: LoggedSearches) -> Iterator:
    """Yield, for each configuration, a function from RankedRequests to action indices."""
    features, costs = (
        log.list_features - log.list_features.mean(0),
        log.targets.mean() - log.targets,
    )
    with tempfile.TemporaryDirectory() as directory:
        with (data := Path(directory, "train")).open("w") as file:
            for row in np.random.default_rng(0).permutation(len(costs)):
                label = f"0:{costs[row]:.4f}:{log.propensities[row]:.6f}"
                file.write(_format_example(log.tokens[row], features[row, None], label))
        for rate, min_propensity in product(_LEARNING_RATES, _MIN_PROPENSITIES):
            model = Path(directory, f"model-{rate}-{min_propensity}")
            options = ["-l", rate, "--clip_p", min_propensity, "--passes", _PASSES, "--holdout_off"]
            _run_workspace(*_FIXED, "-d", data, "-c", "-f", model, *options)
            yield partial(_choose_actions, model.read_bytes())


def _choose_actions(model: bytes, requests: RankedRequests) -> np.ndarray:
    unit_lists = np.eye(requests.list_features.shape[2])
    unit_lists = np.vstack([unit_lists, 0 * unit_lists[0]])
    with tempfile.TemporaryDirectory() as directory:
        model_path, data, output = (Path(directory, name) for name in ("model", "data", "output"))
        model_path.write_bytes(model)
        data.write_text("".join(_format_example(tokens, unit_lists) for tokens in requests.tokens))
        _run_workspace("--quiet", "-t", "-i", model_path, "-d", data, "-p", output, "--rank_all")
        lines = output.read_text().split()
    by_action = [dict(pair.split(":") for pair in line.split(",")) for line in lines]
    costs = np.array([[row[str(i)] for i in range(len(unit_lists))] for row in by_action], float)
    slopes = costs[:, :-1] - costs[:, -1:]
    return np.einsum("bam,bm->ba", requests.list_features, slopes).argmin(axis=1)


def _format_example(tokens: list[str], list_features: np.ndarray, label: str = "") -> str:
    actions = (
        f"{label} |a " + " ".join(f"f{index}:{value:.4f}" for index, value in enumerate(values))
        for values in list_features
    )
    return "\n".join([f"shared |s {' '.join(tokens)}", *actions, "", ""])


def _run_workspace(*arguments: object) -> None:
    Workspace(arg_list=list(map(str, arguments))).finish()
