"""A bundle's manifest.json, which tells a port in any language how to serve a request."""

from pydantic import BaseModel

from safro.assignment import Allocation
from safro.exploration import RelevanceConstraint
from safro.features import FeatureSpec
from safro.fusion_settings import FusionSettings

BUNDLE_FORMAT = 2

PROCEDURE = {
    "assignment": "If `allocation` is set and the request has a user id, take the first of "
    "allocation.arms for which the first 4 bytes of SHA-256(salt + ':' + user id), big-endian, "
    "over 2^32 are under `threshold`. If its `model` is not `run_id`, serve the request from the "
    "bundle in arms/MODEL. Log allocation.allocation_id as `rollout` for every user id.",
    "scores": "Look scores up by name: each arm has its own fusion.objectives, and a reload may "
    "change them. Log every score, and log fusion.objectives as `objectives` beside `weights`. A "
    "request needs all the names of one list in `score_layouts`; the terms of any other objective "
    "that it lacks are 0. An array's columns are the first list there of that length.",
    "terms": "terms[c][j] = transform(scale * scores[c][j]) in float64, j in the order of "
    "fusion.objectives. "
    "The scale is fusion.scales[objective], or 1. The transform is "
    "fusion.transforms[objective], or log1p: log1p is ln(1 + x) for x > -1, log is ln(x) for "
    "x >= 0, linear is x, logit is ln(x) - ln(1 - x) for 0 <= x <= 1. ln(0) is minus infinity.",
    "characters": "int32 [requests, length]. Apply NFKC and lower-casing to the query, trim it, "
    "and replace each run of white space by one space. Keep the first features.query_characters "
    "code points, put a space (32) before and after, then two or more zeros.",
    "numbers": "float32 [requests, columns]: the asinh of each value that `columns` names.",
    "history:NAME": "The user's published feature; NaN if unknown.",
    "context": "For each entry of features.context, in order: if it is `numeric`, a column with "
    "the value, or NaN if that is no finite number; then one per category, 1 if the value equals "
    "it, else 0. Names match in lower case with only their letters and digits. Text is trimmed. "
    'Text that reads as a number is that number; booleans in any case are "true" and "false", '
    'which equal the categories "t" and "f" in a field that lacks them.',
    "candidates": "Their count. With none, use one candidate whose terms are 0.",
    "mean:OBJECTIVE": "The mean of that objective's terms, each clipped to "
    "features.term_bounds[j] if that list is not empty.",
    "rms:OBJECTIVE": "The square root of the mean of the squares of the clipped terms.",
    "weights": "The greedy weights are the graph's output, [requests, objectives]. If `sha256` is "
    "null there is no graph, and they are fusion.production_weights.",
    "order": "By the sum over j of weights[j] * terms[c][j], highest first, leaving out weights of "
    "0. A sum that includes minus infinity is minus infinity. Ties keep input order.",
    "exploration": "Let g be the row of `actions` nearest to the greedy weights. Action a has the "
    "probability q[a] = uniform_share / len(actions), plus (1 - uniform_share) / "
    "len(neighbors[g]) if a is in neighbors[g]. Take uniform numbers u and v. If u < explore, draw "
    "the first a with q[0] + ... + q[a] > v. Serve it unless it equals the greedy weights, or "
    "`relevance` is set and its top_k has more candidates whose raw `objective` score is under "
    "`threshold` than the greedy top_k has. Otherwise serve the greedy weights.",
    "uniform numbers": "With a user id, u and v are bytes 0 to 5 and 6 to 11, big-endian, over "
    "2^48, of SHA-256(':' + UTC day as YYYY-MM-DD + ':' + user id + ':' + normalised query).",
    "propensity": "explore * q[a] for a drawn action. For the greedy weights, 1 minus the sum of "
    "that over all actions that would be served if drawn.",
}


class BundleManifest(BaseModel):
    """One policy: a trained model, or the production weights. Defaults are format 1's behaviour."""

    format_version: int = BUNDLE_FORMAT
    run_id: str  # or "production"
    sha256: str | None  # of the graph; None for the production weights
    allocation: Allocation | None = None  # in the top directory of an exported bundle
    score_layouts: tuple[tuple[str, ...], ...] = ()  # likewise; see ScoreReader
    fusion: FusionSettings
    features: FeatureSpec
    columns: list[str]
    procedure: dict[str, str] = PROCEDURE
    uniform_share: float = 1.0
    relevance: RelevanceConstraint | None = None
    actions: list[list[float]]
    neighbors: list[list[int]] = []
