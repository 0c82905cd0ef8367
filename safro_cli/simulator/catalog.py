"""The queries and products of the simulated shop: generated, or read from the WANDS data set."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from safro.errors import LogFormatError

POOL_SIZE = 60  # products per query, of which each request retrieves a sample

_WANDS_COLUMNS = ["query", "query_class", "relevance", "bm25_name", "average_rating"]
_DEFAULT_RATING = 4.2  # of a product with no rating
_CLASSES = (
    "sofa,lamp,rug,desk,mirror,curtain,kettle,blanket,bookcase,stool,faucet,mattress,planter,"
    "wardrobe,clock,vase,bench,pillow,skillet,hammock,ottoman,chandelier,doormat,crib,grill,"
    "toaster,nightstand,umbrella,quilt,shelf"
)
_MODIFIERS = (
    "oak,velvet,round,outdoor,grey,folding,rustic,brass,kids,marble,woven,navy,compact,"
    "industrial,leather,bamboo"
)


@dataclass(frozen=True)
class Catalog:
    """Arrays are [queries, POOL_SIZE], except `query_classes`, which is [queries]."""

    queries: list[str]
    query_classes: np.ndarray
    relevance: np.ndarray  # 0 irrelevant, 1 partial, 2 exact
    bm25: np.ndarray
    rating: np.ndarray  # 1 to 5


def generate_catalog(rng: np.random.Generator) -> Catalog:
    """Return 480 invented queries in 30 classes."""
    modifiers, classes = _MODIFIERS.split(","), _CLASSES.split(",")
    queries = [f"{modifier} {name}" for name in classes for modifier in modifiers]
    shape = (len(queries), POOL_SIZE)
    relevance = rng.choice(3, shape, p=(0.25, 0.55, 0.2))
    has_match = rng.random(shape) > np.array([0.25, 0.1, 0.02])[relevance]
    return Catalog(
        queries=queries,
        query_classes=np.arange(len(queries)) // len(modifiers),
        relevance=relevance,
        bm25=has_match * rng.lognormal(1 + 0.45 * relevance, 0.45),
        rating=np.clip(5.1 - rng.gamma(1.5, 0.45, shape), 1, 5).round(1),
    )


def read_wands_catalog(path: str, rng: np.random.Generator) -> Catalog:
    """Return the queries of a WANDS Parquet file that have at least POOL_SIZE judged products."""
    try:
        rows = pq.read_table(path, columns=_WANDS_COLUMNS).to_pandas()
    except pa.ArrowInvalid, OSError:
        raise LogFormatError(
            f"{path} is not a Parquet file with the columns {', '.join(_WANDS_COLUMNS)}."
        ) from None
    rows = rows[rows.groupby("query")["query"].transform("size") >= POOL_SIZE]
    if rows["query"].nunique() < 2:
        raise LogFormatError(f"{path} has fewer than 2 queries with {POOL_SIZE} products.")
    pools = rows.groupby("query").sample(POOL_SIZE, random_state=rng)
    first_rows = pools.iloc[::POOL_SIZE]
    return Catalog(
        queries=first_rows["query"].tolist(),
        query_classes=first_rows["query_class"].factorize(use_na_sentinel=False)[0],
        relevance=pools["relevance"].to_numpy(int).reshape(-1, POOL_SIZE),
        bm25=pools["bm25_name"].to_numpy(float).reshape(-1, POOL_SIZE),
        rating=pools["average_rating"].fillna(_DEFAULT_RATING).to_numpy().reshape(-1, POOL_SIZE),
    )
