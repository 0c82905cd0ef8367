"""The comparison step. Each result is cached in the lake, so an interrupted comparison resumes."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from importlib.metadata import version

from safro.bundle import Bundle
from safro.digest import digest_values
from safro.errors import InputError
from safro.lake import storage
from safro_pipeline.comparison.summary import (
    REFERENCE,
    SUMMARY_FILE,
    ComparisonSummary,
    SeedResults,
)
from safro_pipeline.context import StepContext
from safro_pipeline.steps.examples import publish_examples
from safro_pipeline.steps.runs import create_training_context
from training.comparison.runner import ComparisonRunner
from training.comparison.variants import VARIANTS

logger = logging.getLogger(__name__)


def compare_methods(
    context: StepContext,
    seed_count: int,
    only: Sequence[str],
    world: int | None,
    compute_true_metrics: Callable[[Bundle, int], dict[str, float]] | None,
) -> ComparisonSummary:
    """Train and measure the variants that `only` selects, then store and return the summary.

    Training reads one version of the examples without the lake's lock, so nightly runs go on.
    """
    lake, names = context.lake, _select_variants(only)
    with context.lock_lake():
        publish_examples(context)
    training_context, manifest = create_training_context(context, 0), context.manifest
    digest = digest_values(
        version("safro"), manifest.examples_source, training_context.settings, world
    )
    cache_directory = lake.get_path("comparison", "runs", digest)
    learning_rates: dict[str, float] = {}

    def measure_variant(runner: ComparisonRunner, name: str, seed: int) -> dict[str, float]:
        policy = runner.train_variant(name, learning_rates.get(VARIANTS[name].tuned_as or name))
        true_metrics = compute_true_metrics(policy, seed) if compute_true_metrics else {}
        return runner.compute_metrics(policy) | true_metrics

    metrics_by_variant = defaultdict(list)
    for seed in range(seed_count):
        runner = ComparisonRunner(replace(training_context, seed=seed))
        for name in names:
            if (method := VARIANTS[name].tuned_as) and method not in learning_rates:
                tune = partial(runner.select_learning_rate, method)
                learning_rates[method] = _load_or_compute(cache_directory, f"tuning/{method}", tune)
            measure = partial(measure_variant, runner, name, seed)
            metrics = _load_or_compute(cache_directory, f"seed-{seed}/{name}", measure)
            metrics_by_variant[name].append(metrics)

    results, guardrails = SeedResults(metrics_by_variant), training_context.settings.guardrails
    summary = ComparisonSummary(
        through=manifest.through,
        searches=sum(training_context.profile.searches.values()),
        seeds=seed_count,
        world=world,
        limits={name: guardrails.get_limit(name) for name in training_context.profile.observed},
        learning_rates=learning_rates,
        means=results.compute_means(),
        differences=results.compute_differences(),
        claims=results.evaluate_claims(),
    )
    storage.write_json(lake.get_path(SUMMARY_FILE), summary.model_dump(mode="json"))
    return summary


def _select_variants(only: Sequence[str]) -> list[str]:
    choices = [*dict.fromkeys(variant.group for variant in VARIANTS.values()), *VARIANTS]
    if unknown := [name for name in only if name not in choices]:
        raise InputError(f"--only is {unknown[0]!r}, but must be one of: {', '.join(choices)}.")
    selected = {"production", REFERENCE, *(only or choices)}
    return [name for name, variant in VARIANTS.items() if selected & {name, variant.group}]


def _load_or_compute[Value](cache_directory: str, key: str, compute: Callable[[], Value]) -> Value:
    location = storage.join_path(cache_directory, f"{key}.json")
    if not storage.path_exists(location):
        logger.info(f"Computing {key} ...")
        storage.write_json(location, compute())
    return storage.read_json(location)
