"""Replaces `safro` in tests of the DAGs' structure, and records its arguments."""

import json
import os
import sys

arguments = sys.argv[1:]
with open(os.environ["RECORDER_FILE"], "a") as calls:
    print(json.dumps(arguments), file=calls)
if arguments[0] == "arrived":
    print(*arguments[2:], sep="\n")
if arguments[0] == "status":
    promoted = os.getenv("RECORDER_PROMOTED") or None
    print(json.dumps({"promoted": promoted, "canary": None, "allocation_id": None}))
if arguments[0] == "rollout" and (alert := os.getenv("RECORDER_ALERT")):
    assert not os.environ["SAFRO_ALERT"]  # or `safro` would send the alert too
    print(f"Alert: {alert}", file=sys.stderr)
if arguments[0] == os.getenv("RECORDER_FAILS"):
    sys.exit(3)
