"""PySpark's worker daemon, run from the installed package and not from Spark's zip archives.

Python caches no bytecode for an archive and rereads its index for every task, which costs a local
run a second at the start and a tenth of a second per task.
"""

import runpy
import sys

if __name__ == "__main__":
    sys.path[:] = [entry for entry in sys.path if not entry.endswith((".zip", ".jar"))]
    runpy.run_module("pyspark.daemon", run_name="__main__")
