"""The steps that join Spark, the quality gate and training."""
