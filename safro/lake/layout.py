"""The names that SaFRO reserves in a lake's directory."""

import re

MANIFEST_FILE = "manifest.json"
MANIFEST_BACKUP_FILE = "manifest.backup.json"
STORED_SETTINGS_FILE = "stored_settings.json"
FIRST_RUN_MARKER = "_first_run"  # exists from the first run's start until its manifest
STAGING_DIRECTORY = "_safro_staging"  # a run's intermediate files
INSIGHTS_FILE, REPORT_FILE = "insights.json", "report.html"
DELTA_LOG = "_delta_log"
DENYLIST_KEY_FILE = "_denylist_key"  # in the directory of the table `forgotten`

TABLE_NAMES = (
    *("events", "feedback", "activity", "rejects", "searches", "user_days", "labels"),
    *("history", "examples", "forgotten"),
)
# Written only once there is a manifest, except that a first run writes `quality` before it.
OUTPUT_NAMES = (
    *("models", "quality", "comparison", "rollouts", "promotion.json", REPORT_FILE),
    *("study.json", "experiment.json", INSIGHTS_FILE, STORED_SETTINGS_FILE),
)

TABLE_PROPERTIES = {
    # Default statistics would put ids and queries in the log, where `forget` cannot reach.
    "delta.dataSkippingNumIndexedCols": "0",
    # `vacuum` decides which versions expire.
    "delta.enableExpiredLogCleanup": "false",
}

COMMIT_MARKER = {"userMetadata": "safro"}  # in the commitInfo of every commit that SaFRO makes

# The base name of the data files that tasks write: a write id, then a random suffix. `vacuum`
# recognises by it the files of a crashed run, which no commit names.
DATA_FILE_NAME = re.compile(r"safro-[0-9a-f]{12}-[0-9a-f]{16}\.parquet")
