"""The reference of the HTTP API, the Python API and the JSON output, from their definitions."""

import inspect
import re
from collections.abc import Callable, Iterator
from typing import Any, get_args

from pydantic import BaseModel

from etl.notebook import label_searches
from safro import Decision, Decisions, Histories, Ranker
from safro.http.schemas import MAX_CANDIDATES, MAX_QUERY_CHARACTERS, build_openapi_document
from safro_pipeline.analysis.experiment.result import Readout
from training.data.loader import ExampleLoader, create_batch_reader, create_data_loader
from training.evaluation.records import Evaluation, WeightsEvaluation

FUNCTIONS: tuple[Callable[..., Any], ...] = (
    Ranker.load,
    Ranker.from_bundle,
    Ranker.from_weights,
    Ranker.reload,
    Ranker.rank,
    Ranker.rank_batch,
    Decision.record,
    Histories.load,
    label_searches,
    create_data_loader,
    create_batch_reader,
)
HTTP_INTRODUCTION = f"""
`POST /v1/rank` takes a `RankRequest` and returns a `RankResponse`, and `GET /health` returns a
`HealthResponse`. `GET /openapi.json` has their types, and `GET /metrics` the Prometheus metrics.
A request may have {MAX_CANDIDATES:,} candidates and a query of {MAX_QUERY_CHARACTERS:,} characters.
An error's body is `{{"error": "..."}}`.
"""
PYTHON_INTRODUCTION = """
Import `label_searches` from `etl.notebook`, the `create_` functions from `training`, and the
classes from `safro`.
"""
JSON_INTRODUCTION = """
`safro models --json` has an `Evaluation` under each run's `evaluation`. `safro evaluate --json`
prints a `WeightsEvaluation`, and `safro experiment --json` a `Readout`.
"""


def format_http_api() -> Iterator[str]:
    """Yield the lines that describe the endpoints, their bodies and their statuses."""
    document = build_openapi_document(requires_token=False)
    yield from ("## HTTP", HTTP_INTRODUCTION, "| Status | Meaning |", "| --- | --- |")
    for status, response in document["paths"]["/v1/rank"]["post"]["responses"].items():
        yield f"| {status} | {response['description']} |"
    for name in ("RankRequest", "RankResponse", "HealthResponse"):
        schema = document["components"]["schemas"][name]
        yield from ("", f"### {name}", "", schema["description"], "")
        yield from ("| Key | Default | Meaning |", "| --- | --- | --- |")
        for key, field in schema["properties"].items():
            default = "" if field.get("default") is None else f"`{field['default']}`".lower()
            yield f"| `{key}` | {default} | {field.get('description', '')} |"
    yield ""


def format_python_api() -> Iterator[str]:
    """Yield the signatures and docstrings of the public functions, and what they return."""
    yield from ("## Python", PYTHON_INTRODUCTION)
    for function in FUNCTIONS:
        signature = inspect.signature(function)
        parameters = [
            parameter.replace(annotation=parameter.empty)
            for parameter in signature.parameters.values()
            if parameter.name != "self"
        ]
        signature = signature.replace(parameters=parameters, return_annotation=signature.empty)
        yield from (f"### {function.__qualname__}", "", "```text")
        yield from (f"{function.__name__}{signature.format(max_width=80)}", "")
        yield from (inspect.getdoc(function) or "", "```", "")
    for result_class in (Decision, Decisions):
        yield from format_fields(result_class)
    yield from ("### ExampleLoader", "", inspect.getdoc(ExampleLoader) or "", "")


def format_json_output() -> Iterator[str]:
    """Yield the fields of each model that a command prints, nested models included."""
    yield from ("## JSON output", JSON_INTRODUCTION)
    roots = (Evaluation, WeightsEvaluation, Readout)
    for model in dict.fromkeys(model for root in roots for model in iter_models(root)):
        yield from format_fields(model)


def iter_models(annotation: Any) -> Iterator[type[BaseModel]]:
    """Yield the Pydantic models in `annotation`, each before those of its fields."""
    children = get_args(annotation)
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
        children = tuple(field.annotation for field in annotation.model_fields.values())
    for child in children:
        yield from iter_models(child)


def format_fields(record_class: type) -> Iterator[str]:
    """Yield a class's docstring, and its field declarations with their comments."""
    yield from (f"### {record_class.__name__}", "")
    if record_class.__doc__:
        yield from (" ".join(record_class.__doc__.split()), "")
    fields = re.findall(r"^    (\w+: .*|# .*)", inspect.getsource(record_class), re.MULTILINE)
    yield from ("```python", *fields, "```", "")
