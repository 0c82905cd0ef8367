"""Sticky assignment of users to the canary, the holdback or the promoted model."""

import hashlib
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from safro.identity import normalize_user_id

PRODUCTION = "production"  # stands for the production weights wherever a run id may

ArmName = Literal["holdback", "canary"]


def hash_user(salt: str, user_id: str) -> float:
    """Return a uniform number in [0, 1) for a canonical `user_id`.

    It is the first 4 bytes of SHA-256 of the UTF-8 text `salt:user_id`, big-endian, over 2**32.
    """
    digest = hashlib.sha256(f"{salt}:{user_id}".encode(errors="replace")).digest()
    return int.from_bytes(digest[:4], "big") / 2**32


class Arm(BaseModel):
    """The users with `hash_user(salt, user_id) < threshold` that no earlier arm takes.

    Raising `threshold` only adds users, so a ramp moves nobody out of the canary.
    """

    model_config = ConfigDict(frozen=True)

    name: ArmName
    model: str  # a run id, or "production"
    salt: str
    threshold: float = Field(ge=0, le=1)


class Allocation(BaseModel):
    """Which model each user gets. Any change gives a new `allocation_id`."""

    model_config = ConfigDict(frozen=True)

    allocation_id: str  # logged as a record's `rollout`
    default_model: str  # the promoted run id, or "production"
    arms: tuple[Arm, ...] = ()  # tried in order

    @property
    def models(self) -> tuple[str, ...]:
        """Every model that some user gets, `default_model` first."""
        return tuple(dict.fromkeys((self.default_model, *(arm.model for arm in self.arms))))

    def assign_model(self, user_id: object) -> str:
        """Return the run id, or "production", that serves `user_id`.

        A missing or placeholder id, such as "anonymous", gets `default_model`.
        """
        canonical_id = normalize_user_id(user_id)
        if canonical_id is not None:
            for arm in self.arms:
                if hash_user(arm.salt, canonical_id) < arm.threshold:
                    return arm.model
        return self.default_model

    def find_arm(self, name: ArmName) -> Arm | None:
        """Return the arm called `name`, or None."""
        return next((arm for arm in self.arms if arm.name == name), None)

    def compute_shares(self) -> dict[str, float]:
        """Return the share of all users in each arm by name, and in "default"."""
        shares: dict[str, float] = {}
        remainder = 1.0
        for arm in self.arms:
            shares[arm.name] = remainder * arm.threshold
            remainder -= shares[arm.name]
        return {"default": remainder, **shares}
