"""The names of the user history features, which the pipeline computes and the Ranker takes."""

HISTORY_FEATURES = (
    "active_days_7",
    "active_days_28",
    "searches_7",
    "searches_28",
    "idle_days",  # since the last search, counted from the end of the window
    "follow_up_rate",  # share of searches that reformulated the one before
    "mean_log_gap",  # of log(1 + seconds) between searches on one day; 0 if there were none
)
