import json

from safro.lake.records import read_record
from safro_pipeline.analysis.experiment.result import EXPERIMENT_FORMAT, Readout
from safro_pipeline.report.blocks import ReportTable
from safro_pipeline.report.experiment import build_experiment_section


def test_format_1_readout_keeps_every_metric(format_1):
    path = format_1 / "lake" / "experiment.json"
    (stored,) = json.loads(path.read_text())["comparisons"]
    readout = read_record(Readout, str(path), EXPERIMENT_FORMAT)
    assert (readout.primary_metric, readout.comparisons[0].verdict) == (
        "retention",
        stored["verdict"],
    )
    blocks = build_experiment_section(readout).blocks
    _, effects = (block for block in blocks if isinstance(block, ReportTable))
    expected = [f"{effect['control']:.4f}" for effect in stored["metrics"].values()]
    assert sorted(row[1] for row in effects.rows) == sorted(expected)
