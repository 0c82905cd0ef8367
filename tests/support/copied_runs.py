"""Evaluated runs that need no training."""

import shutil

from safro.bundle import Bundle
from safro_pipeline.run_record import Run, RunRegistry


def copy_run(source_lake, lake, run_id, **evaluation):
    """Copy the oldest run of `source_lake` as `run_id`, by default as a proved improvement."""
    source, registry = RunRegistry(source_lake), RunRegistry(lake)
    original = source.list_runs()[0]
    shutil.copytree(source.get_run_path(original.run_id), registry.get_run_path(run_id))
    bundle = Bundle.read(registry.get_bundle_path(run_id))
    bundle.manifest.run_id = run_id
    bundle.write(registry.get_bundle_path(run_id))
    fields = original.model_dump(exclude={"created"}) | {"run_id": run_id}
    incumbent = registry.read_promotion_state().promoted or "production"
    fields["evaluation"] |= {"incumbent": incumbent, "verdict": "better", "promotable": True}
    fields["evaluation"] |= evaluation
    registry.save_run(Run(**fields))
