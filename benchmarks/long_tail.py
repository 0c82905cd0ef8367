"""The value of query features on real queries that training has not seen.

python -m benchmarks.long_tail CACHE_DIRECTORY WANDS_FILE

The simulated shop takes its queries from WANDS, and each query class has one intent. A quarter of
the queries never occur in the log. Knowledge reaches the models as `context_` columns.
"""

from dataclasses import replace
from pathlib import Path

import click
import numpy as np
import pyarrow as pa

from benchmarks.worlds import prepare_context
from etl.labels.relatedness.cache import prepare_vectors
from etl.labels.relatedness.settings import DEFAULT_MODEL
from etl.labels.relatedness.vectors import load_vectors
from etl.labels.relatedness.words import extract_content_words
from safro_cli.simulator.shop import Shop
from safro_cli.simulator.true_metrics import serve_bundle
from safro_cli.simulator.truth import Yardstick
from training.comparison.runner import ComparisonRunner

EMBEDDING_WIDTH = 32


class LongTailShop(Shop):
    """`query_feature` is "none", "embedding" (pretrained token vectors) or "intent" (the truth)."""

    def __init__(self, number, wands, query_feature):
        super().__init__(number, wands)
        queries = self._catalog.queries
        self._is_unseen = np.random.default_rng(number).random(len(queries)) < 0.25
        self._contexts = [{} for _ in queries]
        if query_feature == "intent":
            self._contexts = [{"intent": f"class {intent}"} for intent in self._intents]
        elif query_feature == "embedding":
            rows = _embed_queries(queries).tolist()
            self._contexts = [{f"e{i}": value for i, value in enumerate(row)} for row in rows]
        self._all_shares = self._query_shares
        self.select_queries(is_unseen=False)

    def select_queries(self, is_unseen):
        """Draw later requests evenly from the unseen queries, or from the others by popularity."""
        shares = self._is_unseen if is_unseen else self._all_shares * ~self._is_unseen
        self._query_shares = shares / shares.sum()

    def create_requests(self, users, user_indices, needs, attempts, day, rng):
        requests = super().create_requests(users, user_indices, needs, attempts, day, rng)
        pairs = zip(requests.contexts, needs[:, 0].tolist(), strict=True)
        return replace(requests, contexts=[context | self._contexts[i] for context, i in pairs])


def _embed_queries(queries):
    """Return the leading principal components of the queries' unit vectors."""
    token_vectors = load_vectors(str(prepare_vectors(DEFAULT_MODEL)[0]))
    vectors = token_vectors.embed_queries(extract_content_words(pa.array(queries)))
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1)
    vectors -= vectors.mean(axis=0)
    return vectors @ np.linalg.svd(vectors, full_matrices=False).Vh[:EMBEDDING_WIDTH].T


@click.command(context_settings={"show_default": True})
@click.argument("cache_directory", type=Path)
@click.argument("wands")
@click.option("--world", "world_numbers", multiple=True, default=[1])
@click.option("--searches", "search_count", default=70_000)
def main(cache_directory, wands, world_numbers, search_count):
    for number in world_numbers:
        for query_feature in ("none", "embedding", "intent"):
            shop, name = (
                LongTailShop(number, wands, query_feature),
                f"wands-{query_feature}-{number}",
            )
            context = prepare_context(cache_directory, name, shop, search_count)
            serve = serve_bundle(ComparisonRunner(context).train_variant("default"))
            shares, max_loss = [], context.settings.guardrails.max_loss
            for is_unseen in (False, True):
                shop.select_queries(is_unseen)
                shares.append(Yardstick(shop, 5000, 1_000_000).share_of_gain(serve, max_loss))
            print(f"{name}: {shares[0]:.0%} on seen queries, {shares[1]:.0%} on unseen", flush=True)


if __name__ == "__main__":
    main()
