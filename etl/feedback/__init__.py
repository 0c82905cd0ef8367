"""The definition of an objective's amount: attribution, aggregation and maturity. No Spark."""
