"""Whether the arms have the intended sizes."""

from collections.abc import Mapping

from scipy.stats import chisquare

from safro.errors import InputError
from safro_pipeline.analysis.experiment.result import SampleRatio


def check_sample_ratio(
    arm_sizes: Mapping[str, int], split: Mapping[str, float], mismatch_p: float
) -> SampleRatio:
    """Return the chi-squared test against `split`, or against equal arms if that is empty."""
    split = split or dict.fromkeys(arm_sizes, 1.0)
    if set(split) != set(arm_sizes):
        raise InputError(f"--split must name each arm, and no other: {', '.join(arm_sizes)}.")
    shares = {arm: split[arm] / sum(split.values()) for arm in arm_sizes}
    expected = [share * sum(arm_sizes.values()) for share in shares.values()]
    p_value = float(chisquare(list(arm_sizes.values()), expected).pvalue)
    return SampleRatio(
        users=dict(arm_sizes),
        expected_shares=shares,
        p_value=p_value,
        mismatch=p_value < mismatch_p,
    )
