"""Every speed ratio of docs/results.md, each benchmark in a process of its own."""

import subprocess
import sys

MODULES = (
    *("rank", "serve", "reading_examples", "policy_training"),
    *("labelling", "candidates", "commands", "evidence"),
)

for name in MODULES:
    print(f"\n== {name}", flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
