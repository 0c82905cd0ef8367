"""The start of every update of the label tables."""

from collections.abc import Sequence

from etl.jobs.label.update import UpdateContext
from etl.labels.relatedness import prepare_relatedness
from safro.errors import SettingsError
from safro.lake.manifest import Manifest
from safro_pipeline.context import StepContext
from safro_pipeline.steps.validation import preload_validation


def prepare_update(context: StepContext, inputs: Sequence[str] = ()) -> UpdateContext:
    """Start Spark, with access to the locations `inputs`, and ship the relatedness rule."""
    published, settings = context.published or Manifest(), context.settings
    preload_validation()
    spark = context.open_spark(inputs)
    relatedness = prepare_relatedness(spark, settings.labels)
    if published.relatedness not in (None, relatedness.fingerprint) and not context.restate:
        raise SettingsError(
            f"The files of labels.model={settings.labels.model} differ from those that labelled "
            "this lake. Restore them, or relabel with `safro label --restate`."
        )
    return UpdateContext(
        spark,
        published,
        context.transaction.snapshot,
        context.transaction.file_writer,
        settings.timezone,
        settings.labels,
        relatedness,
    )
