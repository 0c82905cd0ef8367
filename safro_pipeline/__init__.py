"""The application: pipeline steps, rollouts, analyses and the report."""
