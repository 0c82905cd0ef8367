"""Great Expectations' Data Docs for a set of validations, as pages that load nothing remote."""

import re
from collections.abc import Mapping
from html import escape
from typing import Any

from great_expectations.core import ExpectationSuiteValidationResult
from great_expectations.render import RenderedStringTemplateContent
from great_expectations.render.renderer import ValidationResultsPageRenderer
from great_expectations.render.renderer.content_block import (
    ValidationResultsTableContentBlockRenderer,
)
from great_expectations.render.view import DefaultJinjaPageView

from safro.lake import storage

# The stock pages fetch scripts, styles and a logo, which would tell their hosts of every visit.
_REMOTE = re.compile(r"<script\b.*?</script>|<link\b[^>]*>|<img\b[^>]*>|@import[^;]*;", re.DOTALL)
_HEAD = """<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.5 system-ui, sans-serif; max-width: 66rem; margin: 2rem auto !important; }
nav, .modal, .col-lg-2, .collapse, [data-toggle=collapse], button, footer {
  display: none !important;
}
a { pointer-events: none; color: inherit; text-decoration: none; }
li > a { all: revert; }
table { border-collapse: collapse; width: 100%; table-layout: fixed; }
th:first-child { width: 4rem; }
th:nth-child(2) { width: 38%; }
td { overflow-wrap: anywhere; }
th, td { border-bottom: 1px solid #ddd; padding: .3rem .6rem; text-align: left; }
h1, h2, h3, h4, h5 { font-size: 1.1rem; margin: 1.2rem 0 .3rem; }
.alert i { display: none; }
.badge { font-family: monospace; }
.fa-check-circle::before { content: "passed"; color: #17702f; font-style: normal; }
.fa-times::before { content: "failed"; color: #b3261e; font-style: normal; font-weight: bold; }
</style>"""


class NamedResultsRenderer(ValidationResultsTableContentBlockRenderer):
    """The stock table of results, with the name by which errors refer to each expectation."""

    @classmethod
    def _process_content_block(
        cls, content_block: Any, has_failed_evr: bool, render_object: Any = None
    ) -> None:
        super()._process_content_block(content_block, has_failed_evr, render_object)
        content_block.header_row.append("Name")
        for row, result in zip(content_block.table, render_object, strict=True):
            row.append(_render_text(result.expectation_config.meta["name"], "code"))

    @classmethod
    def _render_expectation_description(
        cls, configuration: Any, *_: Any, **kwargs: Any
    ) -> list[Any]:
        return [_render_text(configuration.description, "span")]  # the stock one emits it as HTML


def write_data_docs(
    validations: Mapping[str, ExpectationSuiteValidationResult], output_directory: str
) -> str:
    """Write a page per validation and an index page, and return the index's location."""
    renderer = ValidationResultsPageRenderer(
        {
            "class_name": "ValidationResultsColumnSectionRenderer",
            "table_renderer": {"module_name": __name__, "class_name": "NamedResultsRenderer"},
        }
    )
    view, links = DefaultJinjaPageView(), []
    for name, validation in sorted(validations.items()):
        page = view.render(renderer.render(validation))
        _write_page(
            output_directory, name, _REMOTE.sub("", page).replace("<head>", f"<head>{_HEAD}", 1)
        )
        outcome = "passed" if validation.success else "<b>failed</b>"
        links.append(f'<li><a href="{escape(name)}.html">{escape(name)}</a>: {outcome}</li>')
    index = (
        f"<!doctype html><title>Data Docs</title>{_HEAD}<h1>Data Docs</h1><ul>{''.join(links)}</ul>"
    )
    return _write_page(output_directory, "index", index)


def _render_text(text: str, tag: str) -> RenderedStringTemplateContent:
    """Return `text` as a parameter of a template, which the view escapes."""
    return RenderedStringTemplateContent(
        string_template={"template": "$text", "params": {"text": text}, "tag": tag}
    )


def _write_page(output_directory: str, name: str, page: str) -> str:
    location = storage.join_path(output_directory, f"{name}.html")
    storage.write_bytes(location, page.encode())
    return location
