import re
from pathlib import Path

import pytest

from safro import Ranker


@pytest.mark.slow
@pytest.mark.ci
def test_demo_promotes_policy_with_true_gain_over_fixed_weights(cli, tmp_path):
    outcome = cli("demo", "--lake", tmp_path)
    logging, best_fixed, policy, _ = map(float, re.findall(r"^  (\S+)", outcome.stdout, re.M))
    assert policy > best_fixed > logging
    assert Ranker.load(tmp_path).model != "production"
    assert Path(outcome.stdout.split()[-1]).is_file()
    assert cli("demo", "--lake", tmp_path).stdout == outcome.stdout
