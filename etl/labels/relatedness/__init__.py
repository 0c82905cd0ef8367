"""Whether a query is a reformulation of the one before it."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

    from etl.labels.relatedness.rule import Relatedness
    from etl.labels.relatedness.settings import RelatednessSettings


def prepare_relatedness(spark: SparkSession, settings: RelatednessSettings) -> Relatedness:
    """Return the picklable rule. Its token vectors, if any, are shipped to the executors."""
    from etl.labels.relatedness.rule import Relatedness

    if settings.related != "semantic":
        return Relatedness(settings)

    from etl.labels.relatedness.cache import prepare_vectors

    path, fingerprint = prepare_vectors(settings.model)
    spark.addArtifact(str(path), file=True)
    return Relatedness(settings, fingerprint, vectors_file=path.name)
