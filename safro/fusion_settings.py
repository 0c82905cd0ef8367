"""The [fusion] section: how scores are fused, and which weight vectors a policy may choose."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, model_validator

from safro.errors import SettingsError
from safro.settings import SettingsSection, describe_bad_setting, read_settings_file

MIN_OBJECTIVES = 2
MAX_OBJECTIVES = 8
_KEYS_BY_OBJECTIVE = ("ranges", "scales", "transforms")

Transform = Literal["log1p", "log", "linear", "logit"]
ActionSpace = Literal["grid", "relative", "logged"]
WeightRange = tuple[float, float]


class FusionSettings(SettingsSection):
    """The fused score is `sum_j weight_j * transform_j(scale_j * score_j)`."""

    objectives: tuple[str, ...] = Field(
        default=(),
        description="2 to 8 score names, in the order of `scores` and `weights`. "
        "Empty means the log's score columns.",
    )
    production_weights: tuple[float, ...] = Field(
        default=(),
        description="The weights served without a model, of any sign and sum. "
        "Empty means the vector that dominates the log. Once named, only "
        "`safro promote --weights` changes them.",
    )
    transforms: dict[str, Transform] = Field(
        default={},
        description="Per objective: `log1p` (the default), `log`, `linear` or `logit`. "
        "`log` throughout is a product of powers.",
    )
    scales: dict[str, Annotated[float, Field(gt=0)]] = Field(
        default={}, description="Per objective, a factor applied before the transform. Default 1."
    )
    action_space: ActionSpace = Field(
        default="grid",
        description="The weight vectors that a policy chooses from: `grid`, `relative` or "
        "`logged`. The default is `relative` if `transforms` is set or a weight is negative.",
    )
    max_ratio: float = Field(
        default=3.0,
        ge=1.1,
        le=100,
        description="For `relative`: the largest factor by which a production weight is "
        "multiplied or divided.",
    )
    logged_weights: tuple[tuple[float, ...], ...] = Field(
        default=(), description="For `logged`: the vectors. Empty means those in the log."
    )
    default_range: WeightRange = Field(
        default=(0.1, 0.7), description="For `grid`: the range of every weight."
    )
    ranges: dict[str, WeightRange] = Field(
        default={},
        description="Per objective. For `grid`: a range that replaces `default_range`. For "
        "`relative`: the range of a weight whose production value is 0.",
    )
    steps: int = Field(
        default=7, ge=2, le=101, description="For `grid`: the number of values in each range."
    )
    sum_tolerance: float = Field(
        default=0.01, ge=0, le=1, description="For `grid`: how far an action's sum may be from 1."
    )

    @classmethod
    def read_config(cls, config: str) -> Self:
        """Return the [fusion] section of the settings file `config`. Other sections are ignored."""
        try:
            return cls.model_validate(read_settings_file(config).get("fusion", {}))
        except ValidationError as error:
            problem = error.errors()[0]
            name = ".".join(map(str, ("fusion", *problem["loc"])))
            raise SettingsError(describe_bad_setting(name, problem)) from None

    def get_transform(self, objective: str) -> Transform:
        """Return the transform of `objective`."""
        return self.transforms.get(objective, "log1p")

    def get_formula(self) -> dict[str, tuple[float, Transform, float]]:
        """Return the production weight, transform and scale by objective, zeros left out."""
        return {
            name: (weight, self.get_transform(name), self.scales.get(name, 1.0))
            for name, weight in zip(self.objectives, self.production_weights, strict=False)
            if weight
        }

    def describe_formula(self) -> str:
        """Return the fused score under the production weights, as text."""
        return " + ".join(
            f"{weight:g} * {transform}({'' if scale == 1 else f'{scale:g} * '}{name})"
            for name, (weight, transform, scale) in self.get_formula().items()
        )

    def dump_for_objectives(self, objectives: Sequence[str]) -> dict[str, Any]:
        """Return the keys that were set, adapted to `objectives`.

        A new objective has production weight 0. The production weights are left out if
        `objectives` lacks one whose weight is not 0.
        """
        keys, formula = self.model_dump(mode="json", exclude_unset=True), self.get_formula()
        if tuple(objectives) == self.objectives:
            return keys
        for key in keys.keys() & _KEYS_BY_OBJECTIVE:
            keys[key] = {name: value for name, value in keys[key].items() if name in objectives}
        weights = [formula[name][0] if name in formula else 0.0 for name in objectives]
        return keys | {
            "objectives": list(objectives),
            "production_weights": weights if formula.keys() <= set(objectives) else [],
            "logged_weights": [],
        }

    def with_default_weights(self, weights: Sequence[float]) -> Self:
        """Return a copy with these production weights, unless it has some or the length differs."""
        if self.production_weights or len(weights) != len(self.objectives) or not any(weights):
            return self
        return self._with_changes(production_weights=tuple(weights))

    def with_logged_weights(self, vectors: Iterable[Sequence[float]]) -> Self:
        """Return a copy with the log's vectors, if the action space is `logged` and has none."""
        if self.action_space != "logged" or self.logged_weights:
            return self
        usable = [v for v in vectors if len(v) == len(self.objectives) and any(v)]
        return self._with_changes(logged_weights=usable)

    def _with_changes(self, **changes: Any) -> Self:
        return self.model_validate(self.model_dump(exclude_unset=True) | changes)

    @model_validator(mode="after")
    def _set_default_action_space(self) -> Self:
        has_negative_weight = any(weight < 0 for weight in self.production_weights)
        if "action_space" not in self.model_fields_set and (self.transforms or has_negative_weight):
            # The field stays unset, so that a copy with other weights derives it again.
            object.__setattr__(self, "action_space", "relative")
        return self

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        for low, high in (self.default_range, *self.ranges.values()):
            if low >= high:
                raise ValueError(f"a range needs low < high, but one is [{low}, {high}]")
        vectors = [("logged_weights", vector) for vector in self.logged_weights]
        if self.production_weights:
            vectors.append(("production_weights", self.production_weights))
        for name, vector in vectors:
            if not any(vector):
                raise ValueError(f"{name} are all 0, which defines no order")
            if self.objectives and len(vector) != len(self.objectives):
                raise ValueError(
                    f"{name} needs one number for each of {list(self.objectives)}, "
                    f"but has {len(vector)}"
                )
        if not self.objectives:
            return self
        count = len(self.objectives)
        if not MIN_OBJECTIVES <= count <= MAX_OBJECTIVES or len(set(self.objectives)) < count:
            raise ValueError(
                f"objectives must be {MIN_OBJECTIVES} to {MAX_OBJECTIVES} different names, "
                f"not {list(self.objectives)}"
            )
        for name in _KEYS_BY_OBJECTIVE:
            if unknown := sorted(set(getattr(self, name)) - set(self.objectives)):
                raise ValueError(
                    f"{name} names {unknown}, but the objectives are {list(self.objectives)}"
                )
        return self
