"""The JSON bodies of the HTTP API, and the OpenAPI document generated from them."""

from datetime import date
from typing import Annotated, Any

from pydantic import AwareDatetime, BaseModel, ConfigDict, FailFast, Field, JsonValue
from pydantic.json_schema import models_json_schema

from safro.fusion_settings import MAX_OBJECTIVES

MAX_BODY_BYTES = 4 * 2**20
MAX_CANDIDATES = 10_000
MAX_QUERY_CHARACTERS = 4096
_MAX_FEATURES = 256

_ScoreRow = Annotated[list[float], FailFast(), Field(max_length=MAX_OBJECTIVES)]


class RankRequest(BaseModel):
    """The arguments of `Ranker.rank`, then those of the decision's record."""

    model_config = ConfigDict(strict=True, extra="forbid")

    query: str = Field(max_length=MAX_QUERY_CHARACTERS)
    scores: (
        Annotated[list[_ScoreRow], FailFast(), Field(max_length=MAX_CANDIDATES)]
        | dict[str, Annotated[list[float | None], FailFast(), Field(max_length=MAX_CANDIDATES)]]
    ) = Field(description="Values by name, or a row per candidate and a column per objective.")
    context: dict[str, JsonValue] | None = Field(default=None, max_length=_MAX_FEATURES)
    history: dict[str, float | None] | None = Field(default=None, max_length=_MAX_FEATURES)
    explore: float = Field(default=0.0, ge=0, le=1, description="The exploration rate.")
    user_id: str | int | None = Field(
        default=None, description="Selects the user's arm, and makes exploration repeatable."
    )
    day: date | None = Field(default=None, description="For exploration. Default: the day of ts.")
    ts: AwareDatetime | None = Field(default=None, description="For the record. Default: now.")
    search_id: str | int | None = Field(
        default=None, description="Joins feedback to the record. Default: a random id."
    )
    item_ids: Annotated[list[str | int], FailFast()] | None = Field(
        default=None, description="One per candidate, for the record. Default: their indices."
    )
    shown: int = Field(default=10, ge=0, description="How many results the user is shown.")
    include_record: bool = Field(default=False, description="Return the record. Needs user_id.")


class RankResponse(BaseModel):
    """A decision."""

    objectives: list[str] = Field(description="The names of `weights`, in order.")
    weights: list[float]
    order: list[int] = Field(description="Indices into `scores`, best first.")
    propensity: float
    model: str = Field(description='A run id, or "production".')
    rollout: str | None = Field(description="The allocation that assigned the user.")
    greedy_weights: list[float]
    missing_scores: list[str] = Field(description="The objectives that `scores` lacked.")
    search_id: str
    record: dict[str, Any] | None = Field(description="The log record, if include_record is set.")


class HealthResponse(BaseModel):
    """What the worker that answered is serving."""

    model: str
    rollout: str | None
    objectives: list[str]
    is_stale: bool = Field(description="The last reload failed, so an older model may be serving.")


class ErrorResponse(BaseModel):
    """The cause of a 4xx status."""

    error: str


def build_openapi_document(requires_token: bool) -> dict[str, Any]:
    """Return the OpenAPI 3.1 description of the service."""
    models = (RankRequest, RankResponse, HealthResponse, ErrorResponse)
    references, schemas = models_json_schema(
        [(model, "validation") for model in models], ref_template="#/components/schemas/{model}"
    )

    def describe_body(model: type[BaseModel], description: str) -> dict[str, Any]:
        content = {"application/json": {"schema": references[model, "validation"]}}
        return {"description": description, "content": content}

    errors = {
        "400": "The body is not JSON.",
        "401": "The bearer token is missing or wrong.",
        "403": "A web page sent the request to a server that has no token.",
        "408": "The body did not arrive in time.",
        "422": "A field is missing, unknown or invalid.",
    }
    rank = {
        "operationId": "rank",
        "requestBody": {"required": True, **describe_body(RankRequest, "One search.")},
        "responses": {
            "200": describe_body(RankResponse, "The decision."),
            "413": {"description": f"The body is over {MAX_BODY_BYTES} bytes."},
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
            "schemas": schemas["$defs"],
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
        "security": [{"token": []}] if requires_token else [],
    }
