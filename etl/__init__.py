"""Spark: reading logs, labelling them, and the Delta tables of a lake."""

import os

# huggingface_hub and hf_xet send usage data unless this is set before they are imported.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
