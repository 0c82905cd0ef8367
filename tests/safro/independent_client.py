"""A port written from a bundle's manifest alone: `python independent_client.py DIRECTORY`.

It prints its results for the bundle's example requests. NumPy only carries tensors to ONNX Runtime.
"""

import hashlib
import itertools
import json
import math
import os
import sys
import unicodedata
from pathlib import Path

import numpy as np


def compute_log(value):
    return math.log(value) if value else -math.inf


TRANSFORMS = {
    "log1p": math.log1p,
    "log": compute_log,
    "linear": float,
    "logit": lambda value: compute_log(value) - compute_log(1 - value),
}


def load_policy(directory):
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    from onnxruntime import InferenceSession

    manifest = json.loads((directory / "manifest.json").read_bytes())
    return manifest, manifest["sha256"] and InferenceSession(directory / "policy.onnx")


def assign_model(manifest, user_id):
    for arm in manifest["allocation"]["arms"] if manifest["allocation"] else []:
        digest = hashlib.sha256(f"{arm['salt']}:{user_id}".encode()).digest()
        if int.from_bytes(digest[:4]) / 2**32 < arm["threshold"]:
            return arm["model"]
    return manifest["run_id"]


def normalize_query(query):
    return " ".join(unicodedata.normalize("NFKC", query).lower().split())


def fold_name(name):
    return "".join(filter(str.isalnum, name.lower()))


def normalize_value(value):
    text = str(value).strip()
    if text.lower() in ("true", "false"):
        return text.lower()
    try:
        return float(text)
    except ValueError:
        return None if value is None else text


def compute_terms(fusion, scores):
    columns = []
    for name in fusion["objectives"]:
        transform = TRANSFORMS[fusion["transforms"].get(name, "log1p")]
        columns.append([transform(fusion["scales"].get(name, 1) * score) for score in scores[name]])
    return list(zip(*columns, strict=True))


def encode_inputs(features, request, terms):
    text = normalize_query(request["query"])[: features["query_characters"]]
    row = [(request["history"] or {}).get(name, math.nan) for name in features["history"]]
    context = {fold_name(name): value for name, value in request["context"].items()}
    for field in features["context"]:
        value = normalize_value(context.get(fold_name(field["name"])))
        if value in ("true", "false") and value not in field["categories"]:
            value = value[0]
        if field["numeric"]:
            row.append(value if isinstance(value, float) and math.isfinite(value) else math.nan)
        row += [float(value == category) for category in field["categories"]]
    if features["candidate_summary"]:
        columns = list(zip(*terms, strict=True))
        for index, (low, high) in enumerate(features["term_bounds"]):
            columns[index] = [min(max(term, low), high) for term in columns[index]]
        row.append(len(terms))
        row += [sum(column) / len(terms) for column in columns]
        row += [math.sqrt(sum(term**2 for term in column) / len(terms)) for column in columns]
    return {"characters": [32, *map(ord, text), 32, 0, 0], "numbers": list(map(math.asinh, row))}


def order_candidates(terms, weights):
    def fuse_terms(row):
        products = [weight * term for weight, term in zip(weights, row, strict=True) if weight]
        return -math.inf if -math.inf in products else sum(products)

    return sorted(range(len(terms)), key=lambda candidate: -fuse_terms(terms[candidate]))


def count_violations(manifest, request, terms, weights):
    if not (relevance := manifest["relevance"]):
        return 0
    scores = request["named_scores"][relevance["objective"]]
    top = order_candidates(terms, weights)[: relevance["top_k"]]
    return sum(scores[candidate] < relevance["threshold"] for candidate in top)


def sample_weights(manifest, request, terms, greedy, user):
    actions, share = manifest["actions"], manifest["uniform_share"]
    nearest = min(range(len(actions)), key=lambda action: math.dist(actions[action], greedy))
    neighbors = manifest["neighbors"][nearest]
    probabilities = [
        share / len(actions) + (1 - share) * (action in neighbors) / len(neighbors)
        for action in range(len(actions))
    ]
    max_violations = count_violations(manifest, request, terms, greedy)
    propensities = {
        action: user["explore"] * probabilities[action]
        for action, weights in enumerate(actions)
        if math.dist(weights, greedy) > 1e-9
        and count_violations(manifest, request, terms, weights) <= max_violations
    }
    key = f":{user['day']}:{user['user_id']}:{normalize_query(request['query'])}"
    digest = hashlib.sha256(key.encode()).digest()
    u, v = int.from_bytes(digest[:6]) / 2**48, int.from_bytes(digest[6:12]) / 2**48
    drawn = sum(total <= v for total in itertools.accumulate(probabilities[:-1]))
    if u < user["explore"] and drawn in propensities:
        return actions[drawn], propensities[drawn]
    return greedy, 1 - sum(propensities.values())


def rank_request(policy, request, user=None):
    manifest, graph = policy
    terms = compute_terms(manifest["fusion"], request["named_scores"])
    inputs, weights, propensity = {}, manifest["fusion"]["production_weights"], 1
    if graph:
        inputs = encode_inputs(manifest["features"], request, terms)
        dtypes = {"characters": np.int32, "numbers": np.float32}
        tensors = {name: np.array([inputs[name]], dtype) for name, dtype in dtypes.items()}
        weights = graph.run(["weights"], tensors)[0][0].tolist()
    if user:
        weights, propensity = sample_weights(manifest, request, terms, weights, user)
    order = order_candidates(terms, weights)
    return inputs | {
        "model": manifest["run_id"],
        "weights": weights,
        "order": order,
        "propensity": propensity,
    }


if __name__ == "__main__":
    root = Path(sys.argv[1])
    default_policy = load_policy(root)
    policies = {path.name: load_policy(path) for path in root.glob("arms/*")}
    results = []
    for example in json.loads((root / "examples.json").read_bytes()):
        user = example["with_user"]
        policy = policies.get(assign_model(default_policy[0], user["user_id"]), default_policy)
        with_user = rank_request(policy, example, user)
        results.append(rank_request(default_policy, example) | {"with_user": with_user})
    print(json.dumps(results))
    assert "safro" not in sys.modules
