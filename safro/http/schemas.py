"""The JSON bodies of the HTTP API, and the OpenAPI document generated from them."""

from datetime import date
from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.json import schema_components

from safro.fusion_settings import MAX_OBJECTIVES

MAX_BODY_BYTES = 4 * 2**20
MAX_CANDIDATES = 10_000
MAX_QUERY_CHARACTERS = 4096
_MAX_FEATURES = 256

_Candidates = Meta(max_length=MAX_CANDIDATES)
_Features = Meta(max_length=_MAX_FEATURES)
_ScoreRows = Annotated[list[Annotated[list[float], Meta(max_length=MAX_OBJECTIVES)]], _Candidates]
_NamedScores = dict[str, Annotated[list[float | None], _Candidates]]


class RankRequest(Struct, forbid_unknown_fields=True):
    """The arguments of `Ranker.rank`, then those of the decision's record."""

    query: Annotated[str, Meta(max_length=MAX_QUERY_CHARACTERS, description="As typed.")]
    scores: Annotated[
        _NamedScores | _ScoreRows,
        Meta(description="Values by name, or a row per candidate and a column per objective."),
    ]
    context: Annotated[
        Annotated[dict[str, Any], _Features] | None,
        Meta(description="The log's `context_` values, without the prefix."),
    ] = None
    history: Annotated[
        Annotated[dict[str, float | None], _Features] | None,
        Meta(description="The user's row of the `history` table."),
    ] = None
    explore: Annotated[float, Meta(ge=0, le=1, description="The exploration rate.")] = 0.0
    user_id: Annotated[
        str | int | None, Meta(description="Selects the arm, and makes exploration repeatable.")
    ] = None
    day: Annotated[date | None, Meta(description="For exploration. Default: that of ts.")] = None
    ts: Annotated[str | None, Meta(description="ISO 8601 with a time zone. Default: now.")] = None
    search_id: Annotated[
        str | int | None, Meta(description="Joins feedback to the record. Default: a random id.")
    ] = None
    item_ids: Annotated[
        list[str | int] | None, Meta(description="One per candidate. Default: their indices.")
    ] = None
    shown: Annotated[int, Meta(ge=0, description="How many results the user is shown.")] = 10
    include_record: Annotated[bool, Meta(description="Return the record. Needs user_id.")] = False


class RankResponse(Struct):
    """A decision."""

    objectives: Annotated[tuple[str, ...], Meta(description="The names of `weights`, in order.")]
    weights: Annotated[list[float], Meta(description="The fusion weights that were served.")]
    order: Annotated[list[int], Meta(description="Candidate indices, best first.")]
    propensity: Annotated[float, Meta(description="The probability of serving `weights`.")]
    model: Annotated[str, Meta(description='A run id, or "production".')]
    rollout: Annotated[str | None, Meta(description="The allocation that assigned the user.")]
    greedy_weights: Annotated[list[float], Meta(description="The weights without exploration.")]
    missing_scores: Annotated[list[str], Meta(description="The objectives that `scores` lacked.")]
    search_id: Annotated[str, Meta(description="The request's, or a generated one.")]
    record: Annotated[dict[str, Any] | None, Meta(description="Set by include_record.")]


class HealthResponse(Struct):
    """What the worker that answered is serving."""

    model: Annotated[str, Meta(description='The promoted run, or "production".')]
    rollout: Annotated[str | None, Meta(description="The id of the current allocation.")]
    objectives: Annotated[tuple[str, ...], Meta(description="The columns of an array of scores.")]
    is_stale: Annotated[bool, Meta(description="The last reload failed.")]


class ErrorResponse(Struct):
    """The cause of a 4xx status."""

    error: str


def build_openapi_document(requires_token: bool) -> dict[str, Any]:
    """Return the OpenAPI 3.1 description of the service."""
    models = (RankRequest, RankResponse, HealthResponse, ErrorResponse)
    references, schemas = schema_components(models, ref_template="#/components/schemas/{name}")

    def describe_body(model: type[Struct], description: str) -> dict[str, Any]:
        content = {"application/json": {"schema": references[models.index(model)]}}
        return {"description": description, "content": content}

    errors = {
        "400": "The body is not JSON.",
        "401": "The bearer token is missing or wrong.",
        "403": "A web page sent the request to a server that has no token.",
        "408": "The body did not arrive in time.",
        "413": f"The body is over {MAX_BODY_BYTES} bytes.",
        "422": "A field is missing, unknown or invalid.",
    }
    rank = {
        "operationId": "rank",
        "requestBody": {"required": True, **describe_body(RankRequest, "One search.")},
        "responses": {
            "200": describe_body(RankResponse, "The decision."),
            **{status: describe_body(ErrorResponse, text) for status, text in errors.items()},
        },
    }
    health = {
        "operationId": "getHealth",
        "security": [],
        "responses": {"200": describe_body(HealthResponse, "A model is serving.")},
    }
    metrics = {
        "operationId": "getMetrics",
        "responses": {"200": {"description": "Prometheus metrics, summed over the workers."}},
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "SaFRO", "version": "1"},
        "paths": {
            "/v1/rank": {"post": rank},
            "/health": {"get": health},
            "/metrics": {"get": metrics},
        },
        "components": {
            "schemas": schemas,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
        "security": [{"token": []}] if requires_token else [],
    }
