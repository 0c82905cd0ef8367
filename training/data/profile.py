"""The data profile: statistics that define the models' inputs, stored in the run record."""

from datetime import date

from pydantic import AliasChoices, BaseModel, Field

from safro.features import FeatureSpec
from training.settings import Target


class SwitchSimilarity(BaseModel):
    """How quick switches look: 1 like reformulated searches, 0 like those with no follow-up."""

    value: float
    standard_error: float

    def indicates_failure(self, previous: bool | None) -> bool:
        """Return whether they are nearer to reformulations, and 3 standard errors from the others.

        A `previous` answer stands until the value is 3 standard errors past the midpoint.
        """
        margin = 3 * self.standard_error
        if previous is None:
            return self.value > max(0.5, margin)
        return self.value > (0.5 - margin if previous else 0.5 + margin)


class DataProfile(BaseModel):
    """Format 1 records have no `score_knees`: their models read the fusion terms."""

    searches: dict[str, int]  # by split
    first_day: date = date.min  # earlier examples precede a change in the users, and are not read
    top_k: int
    engagement: tuple[str, ...]  # the objectives whose feedback counts as engagement
    relevance: str | None  # the objective that the relevance threshold applies to
    relevance_threshold: float | None = None  # the default, taken from the production lists
    observed: tuple[str, ...]  # the objectives that have feedback
    signed: tuple[str, ...] = ()  # those of `observed` that have negative amounts
    # The objectives whose feedback the satisfaction network also fits; `engagement` in format 1.
    auxiliary: tuple[str, ...] = Field(validation_alias=AliasChoices("auxiliary", "engagement"))
    features: FeatureSpec
    query_words: bool = False  # whether the query encoder reads whole words; not in format 1
    number_means: list[float]  # of the dense features
    number_scales: list[float]
    score_knees: list[float] | None = None  # see profiling.normalize_scores
    score_means: list[float] = Field(validation_alias=AliasChoices("score_means", "term_means"))
    score_scales: list[float] = Field(validation_alias=AliasChoices("score_scales", "term_scales"))
    switch_similarity: SwitchSimilarity | None = None  # None with no feedback, or few switches
    previous_switch_failure: bool | None = None  # what "auto" chose in the lake's previous run

    def counts_switches_as_failures(self, target: Target) -> bool:
        """Return whether a quick switch has a satisfaction of 0 under `reward.target`."""
        if target == "auto":
            similarity, previous = self.switch_similarity, self.previous_switch_failure
            return similarity.indicates_failure(previous) if similarity else bool(previous)
        return target == "no_quick_switch"
