"""The [reward], [training], [guardrails] and [evaluation] settings sections."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from safro.feedback_settings import FeedbackSettings
from safro.fusion_settings import FusionSettings
from safro.settings import SettingsSection
from safro.statistics.guardrails import GuardrailRule

Method = Literal["expectation", "drpo", "grpo", "ddpg", "rlur", "auro", "fixed", "production"]
Target = Literal["auto", "label", "no_quick_switch"]
SettingsChanges = dict[str, dict[str, Any]]  # section name -> key -> value

PAPER_PRESET: SettingsChanges = {
    "reward": {"engagement_source": "logged", "common_scale": False, "target": "label"},
    "training": {
        "method": "drpo",
        "traf": True,
        "group_size": 16,
        "entropy": 0.05,
        "constrained": False,
    },
}


class RewardSettings(SettingsSection):
    """The reward of a ranked list."""

    target: Target = Field(
        "auto",
        description="The satisfaction that training, the gate and the rollout use. `label` is the "
        "stored column, and `no_quick_switch` is 0 after a quick switch. `auto` is the latter if "
        "the log has feedback and its quick switches resemble its reformulated searches. It "
        "keeps the previous run's choice until the log clearly contradicts it.",
    )
    engagement_weight: float = Field(1.0, ge=0, description="Weight of the engagement term.")
    satisfaction_weight: float = Field(1.0, ge=0, description="Weight of the satisfaction term.")
    engagement_objectives: tuple[str, ...] | None = Field(
        None,
        description="Objectives whose feedback counts as engagement. By default `click` and "
        "`long_play`; if neither has feedback, every objective that has and should increase, "
        "except relevance.",
    )
    engagement_source: Literal["modelled", "logged"] = Field(
        "modelled",
        description="`modelled` is the predicted amount of feedback; `logged` is NDCG against "
        "the logged feedback.",
    )
    common_scale: bool = Field(
        True,
        description="Divide each term by its standard deviation across the lists of a request.",
    )
    relevance_objective: str | None = Field(
        None,
        description="The objective that `relevance_threshold` applies to. By default "
        "`relevance`, if there is such an objective.",
    )
    relevance_threshold: float | None = Field(
        None,
        description="A list violates the relevance constraint if one of its top k scores is "
        "below this. By default, the value that 1% of the production lists violate.",
    )
    top_k: int = Field(10, ge=1, le=50, description="Depth of the list that the models read.")

    @model_validator(mode="after")
    def _validate_weights(self) -> Self:
        if not (self.engagement_weight or self.satisfaction_weight):
            raise ValueError("engagement_weight and satisfaction_weight cannot both be 0")
        return self


class TrainingSettings(SettingsSection):
    """How the reward model and the policy are fitted."""

    preset: Literal["default", "paper"] = Field(
        "default",
        description="`paper` is DRPO with TRAF and the paper's reward, unconstrained. Settings "
        "that you name override the preset.",
    )
    method: Method = Field("expectation", description="The policy optimisation method.")
    constrained: bool = Field(
        True,
        description="Train subject to the guardrail limits. Promotion checks them either way.",
    )
    traf: bool = Field(True, description="Use task-relation-aware fusion in the policy's head.")
    group_size: int = Field(
        16, ge=2, le=256, description="Actions sampled per request by `grpo` and `drpo`."
    )
    entropy: float = Field(0.02, ge=0, le=10, description="Weight of the entropy bonus.")
    clip: float = Field(
        0.2, gt=0, lt=1, description="Clipping range of the probability ratio in `grpo` and `drpo`."
    )
    learning_rate: float = Field(0.003, gt=0, le=1, description="The policy's learning rate.")
    policy_epochs: int = Field(6, ge=1, le=1000, description="Training epochs of the policy.")
    policy_searches: int = Field(
        50_000, ge=1000, description="Maximum number of searches that the policy trains on."
    )
    reward_model_epochs: int = Field(
        6,
        ge=1,
        le=1000,
        description="Training epochs of the reward model, each of at most 128,000 searches.",
    )
    half_life_days: float = Field(
        14,
        ge=0,
        description="A search's weight in the reward model halves with this age, or after 40,000 "
        "newer training searches if those take longer. 0 weights all days equally.",
    )


class GuardrailSettings(SettingsSection):
    """Limits on the loss of each objective's feedback, relative to the production weights."""

    max_loss: float = Field(
        0.02,
        ge=0,
        le=1,
        description="Largest relative loss of feedback per search, for every objective that has "
        'feedback; with `direction = "decrease"`, the largest rise. 1 turns the guardrail off.',
    )
    limits: dict[str, Annotated[float, Field(ge=0, le=1)]] = Field(
        default_factory=dict, description="Overrides of `max_loss`, by objective."
    )
    max_risk: float = Field(
        0.10,
        ge=0,
        le=1,
        description="The relative loss that the evidence must exclude before a promotion, or "
        "the objective's limit if that is larger.",
    )

    def get_limit(self, objective: str) -> float:
        """Return the largest allowed relative loss of `objective`; 1 means no guardrail."""
        return self.limits.get(objective, self.max_loss)

    def get_rule(self, objective: str, direction: int = 1) -> GuardrailRule:
        """Return the rule of `objective`. `direction` is -1 if less of it is better."""
        limit = self.get_limit(objective)
        return GuardrailRule(limit, max(self.max_risk, limit), direction)


class EvaluationSettings(SettingsSection):
    """The off-policy evaluation and its promotion rule."""

    false_promotion_rate: float = Field(
        0.05,
        gt=0,
        le=0.5,
        description="Largest probability of promoting a model with no gain, over all tests "
        "against one incumbent in any 30 days of the log.",
    )
    min_effective_size: float = Field(
        100,
        ge=10,
        description="Effective sample size that each policy needs, where their lists differ.",
    )
    min_replay_rate: float = Field(
        0.25,
        ge=0,
        le=1,
        description="Share of searches whose logged order the fusion formula must reproduce. "
        "Set 0 if the formula is right and a later stage reorders the list.",
    )
    max_violation_rise: float = Field(
        0.005,
        ge=0,
        le=1,
        description="A significant rise of more than this in the share of lists that violate "
        "`reward.relevance_threshold` blocks promotion.",
    )
    max_searches: int = Field(
        50_000,
        ge=1000,
        description="The outcome model is fitted on at most this many searches. Evaluation reads "
        "every explored search, and this many of the others, or 5% of them if that is more.",
    )
    min_query_users: int = Field(
        20,
        ge=2,
        description="A query or context value that fewer users have is in no run or insight.",
    )


class RunSettings(SettingsSection):
    """Every setting that a training run depends on."""

    fusion: FusionSettings = FusionSettings()
    deployed_production: FusionSettings | None = None  # its objectives may differ from `fusion`'s
    reward: RewardSettings = RewardSettings()
    training: TrainingSettings = TrainingSettings()
    guardrails: GuardrailSettings = GuardrailSettings()
    evaluation: EvaluationSettings = EvaluationSettings()
    feedback: dict[str, FeedbackSettings] = {}  # by objective

    def with_preset(self) -> Self:
        """Return a copy in which `training.preset` fills in the keys that were not set."""
        if self.training.preset == "default":
            return self
        overrides = self.model_dump(
            exclude_unset=True, exclude={"fusion", "deployed_production", "feedback"}
        )
        return self.with_changes(PAPER_PRESET).with_changes(overrides)

    def with_changes(self, changes: SettingsChanges) -> Self:
        """Return a validated copy with `changes` applied."""
        return self.model_validate(
            {
                name: section.model_dump() | changes[name] if name in changes else section
                for name, section in self
            }
        )
