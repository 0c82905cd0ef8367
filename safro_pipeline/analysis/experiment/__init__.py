"""Reading out an A/B test."""
