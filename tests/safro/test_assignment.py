import pytest
from hypothesis import given
from hypothesis import strategies as st

from safro.assignment import Allocation, Arm, hash_user

USERS = [f"user{index}" for index in range(20_000)]


def create_allocation(canary_threshold=0.2):
    arms = (
        Arm(name="holdback", model="production", salt="h", threshold=0.05),
        Arm(name="canary", model="new", salt="c", threshold=canary_threshold),
    )
    return Allocation(allocation_id="a", default_model="old", arms=arms)


def test_hash_matches_sha256sum():
    # printf 'canary-1:u42' | sha256sum
    assert hash_user("canary-1", "u42") == 0x159724DF / 2**32


def test_arm_sizes_match_allocation_shares():
    allocation = create_allocation()
    models = [allocation.assign_model(user) for user in USERS]
    actual = [models.count(model) / len(USERS) for model in ("old", "production", "new")]
    assert list(allocation.compute_shares().values()) == pytest.approx([0.76, 0.05, 0.19])
    assert actual == pytest.approx([0.76, 0.05, 0.19], abs=0.008)


@given(st.text())
def test_ramp_only_moves_users_into_the_canary(user_id):
    before, after = (create_allocation(share).assign_model(user_id) for share in (0.2, 0.9))
    assert after == before or (before, after) == ("old", "new")


def test_ids_are_normalised_as_in_the_log():
    allocation = create_allocation(0.5)
    for number in range(1, 50):
        assert len({allocation.assign_model(v) for v in (number, float(number), f"{number}")}) == 1
    full_canary = create_allocation(1)
    assert {full_canary.assign_model(value) for value in (None, "", "anonymous")} == {"old"}
