"""The stored evidence on a canary or a holdback: rollouts/<salt of the arm>.json."""

from datetime import date

from pydantic import BaseModel

from etl.tables.lake import Lake
from safro.assignment import ArmName
from safro.lake import storage
from safro.lake.records import read_record
from safro_pipeline.analysis.sequential.results import Assessment

EVIDENCE_FORMAT = 3
EVIDENCE_DIRECTORY = "rollouts"


class RolloutEvidence(BaseModel):
    """`model` against `baseline`, on the days that the log attributes to the arm's allocations."""

    format_version: int = EVIDENCE_FORMAT
    arm: ArmName
    salt: str
    model: str  # the canary, or for a holdback the promoted model
    baseline: str
    through: date  # the lake's newest day at the analysis
    source: str = ""  # a digest of the table versions and settings that were analysed
    user_counts: dict[str, int] = {}  # of the users seen, by model, on the last assessed day
    compliance: float = 0.0  # the lower of both arms' shares of requests served as assigned
    assessments: list[Assessment] = []  # cumulative, one per day; empty if there was no traffic
    look_days: list[date] = []  # a canary's planned looks
    # Of a holdback: the canary against it. The canary's own sums cannot give that comparison,
    # because CUPED's pre-period would include the promoted model's effect.
    canary: RolloutEvidence | None = None


def find_evidence(lake: Lake, salt: str) -> RolloutEvidence | None:
    """Return the stored evidence on the arm drawn with `salt`, or None."""
    location = lake.get_path(EVIDENCE_DIRECTORY, f"{salt}.json")
    return read_record(RolloutEvidence, location, EVIDENCE_FORMAT)


def save_evidence(lake: Lake, evidence: RolloutEvidence) -> None:
    """Replace the stored evidence atomically. It is derived data, so it needs no lock."""
    location = lake.get_path(EVIDENCE_DIRECTORY, f"{evidence.salt}.json")
    storage.write_bytes(location, evidence.model_dump_json().encode())
