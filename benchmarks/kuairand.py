"""The methods on real feedback: KuaiRand-Pure (Kuaishou, CC BY-SA 4.0), through `safro` itself.

python -m benchmarks.kuairand PARQUET_DIRECTORY LAKE
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

from etl.tables.lake import Lake
from safro_cli.main import main as safro
from safro_pipeline.run_record import RunRegistry
from safro_pipeline.steps.runs import load_training_context
from training.comparison.retention import build_history_features, fit_logistic_regression
from training.context import TrainingContext
from training.data.examples import Split

OBJECTIVES = ["click", "long_play", "watch_time"]
_PRIOR_IMPRESSIONS = 10
_VISIT_GAP_MS = 1_800_000


def main(source: str, lake: str) -> None:
    with tempfile.TemporaryDirectory() as directory:
        impressions = pd.concat(map(pd.read_parquet, sorted(Path(source).glob("*.parquet"))))
        build_log(impressions).to_parquet(log := f"{directory}/visits.parquet")
        settings = ["--set", "timezone=Asia/Shanghai", "--set", "labels.related=lexical"]
        safro(["label", log, "--lake", lake, *settings], standalone_mode=False)
    safro(["train", "--lake", lake], standalone_mode=False)
    only = [f"--only={name}" for name in ("best-fixed", "paper")]
    safro(["compare", "--lake", lake, "--seeds=2", *only], standalone_mode=False)

    run = RunRegistry(lake).find_newest_evaluated_run()
    fit, context = (
        run.evaluation.fit["reward_model"].model_dump(),
        load_training_context(Lake(lake), run),
    )
    (train, train_labels), (test, labels) = (
        _read_user_features(context, split) for split in ("train", "test")
    )
    user_only = expit(test @ fit_logistic_regression(train, train_labels))
    print(
        f"Squared error on test users: reward model {fit['mse']:.4f}, "
        f"user only {np.mean((user_only - labels) ** 2):.4f}, constant {fit['constant_mse']:.4f}"
    )


def build_log(impressions: pd.DataFrame) -> pd.DataFrame:
    """Return a flat log in which a visit is a request. The first day only fits the scores."""
    views = impressions.drop_duplicates(["user_id", "video_id", "time_ms"])
    views = views.sort_values(["user_id", "time_ms", "video_id"], ignore_index=True)
    visit = (~(views.groupby("user_id").time_ms.diff() <= _VISIT_GAP_MS)).cumsum()
    started = pd.to_datetime(views.time_ms.groupby(visit).transform("min"), unit="ms", utc=True)
    log = pd.DataFrame(
        {
            "search_id": visit.astype(str),
            "user_id": views.user_id.astype(str),
            "ts": started,
            "query": "feed",
            "context_tab": "tab " + views.tab.groupby(visit).transform("first").astype(str),
            "item_id": views.video_id.astype(str),
            "position": views.groupby(visit).cumcount() + 1,
            "click": views.is_click.astype(float),
            "long_play": views.long_view.astype(float),
            "watch_time": views.play_time_ms.astype(float) / 60_000,
        }
    )
    length = np.log2(1 + views.duration_ms.astype(float) / 1000).astype(int)
    keys = pd.DataFrame({"length": length, "video": views.video_id})
    shown_at = pd.to_datetime(views.time_ms, unit="ms", utc=True)
    day = started.dt.tz_convert("Asia/Shanghai").dt.normalize()
    scores = [
        _compute_scores(log.loc[shown_at < today, OBJECTIVES], keys, keys[day == today])
        for today in np.sort(day.unique())
        if (shown_at < today).any()
    ]
    log = log.join(pd.concat(scores).add_prefix("score_"), how="inner")
    return log.drop_duplicates(["search_id", "item_id"])


def _compute_scores(
    earlier: pd.DataFrame, keys: pd.DataFrame, target_keys: pd.DataFrame
) -> pd.DataFrame:
    """Return each video's mean feedback, shrunk towards its length's mean and the global one."""
    estimate = np.tile(earlier.mean(), (len(target_keys), 1))
    for key in keys:
        groups = earlier.groupby(keys[key])
        sums, counts = (
            t.reindex(target_keys[key], fill_value=0) for t in (groups.sum(), groups.count())
        )
        estimate = (sums.values + _PRIOR_IMPRESSIONS * estimate) / (
            counts.values + _PRIOR_IMPRESSIONS
        )
    return pd.DataFrame(estimate, target_keys.index, OBJECTIVES)


def _read_user_features(context: TrainingContext, split: Split) -> tuple[np.ndarray, np.ndarray]:
    blocks = [
        (build_history_features(b), b.satisfaction) for b in context.examples.read_blocks(split)
    ]
    features, labels = map(np.concatenate, zip(*blocks, strict=True))
    return features, labels


if __name__ == "__main__":
    main(*sys.argv[1:])
