"""Policy objectives. Each yields one loss per gradient step on a batch of `rewards` [b, a]."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from training.settings import TrainingSettings

_STEPS_PER_SAMPLE = 2  # the first step has a probability ratio of 1, and so never clips

# Returns the log-probabilities [b, a] under the current parameters.
PolicyFunction = Callable[[], Tensor]


def compute_expectation_losses(
    policy: PolicyFunction, rewards: Tensor, settings: TrainingSettings
) -> Iterator[Tensor]:
    """Yield the negative of the exact expected reward plus the entropy bonus.

    Unlike group-standardized advantages, this weights a request by how much its lists differ.
    """
    log_probabilities = policy()
    expected_reward = (log_probabilities.exp() * _center_values(rewards)).sum(dim=1)
    yield -(expected_reward + settings.entropy * compute_entropy(log_probabilities)).mean()


def compute_sampled_losses(
    policy: PolicyFunction, rewards: Tensor, settings: TrainingSettings
) -> Iterator[Tensor]:
    """Sample a group of actions per request, and return the DRPO or GRPO losses."""
    log_probabilities = policy()
    actions = sample_actions(log_probabilities, settings.group_size)
    group_rewards = rewards.gather(1, actions)
    return compute_surrogate_losses(policy, log_probabilities, actions, group_rewards, settings)


def sample_actions(log_probabilities: Tensor, group_size: int) -> Tensor:
    """Return action indices [b, group_size], drawn with replacement."""
    return torch.multinomial(log_probabilities.detach().exp(), group_size, replacement=True)


def compute_surrogate_losses(
    policy: PolicyFunction,
    log_probabilities: Tensor,
    actions: Tensor,
    rewards: Tensor,
    settings: TrainingSettings,
) -> Iterator[Tensor]:
    """Yield the clipped surrogate losses, with an entropy bonus.

    `actions` [b, group] were sampled from `log_probabilities` [b, a] and earned `rewards`.
    """
    sampling = log_probabilities.detach()
    advantages = compute_advantages(rewards, settings.method == "drpo")
    for step in range(_STEPS_PER_SAMPLE):
        log_probabilities = policy() if step else log_probabilities
        ratio = (log_probabilities.gather(1, actions) - sampling.gather(1, actions)).exp()
        clipped_ratio = ratio.clamp(1 - settings.clip, 1 + settings.clip)
        surrogate = torch.minimum(ratio * advantages, clipped_ratio * advantages).mean()
        yield -(surrogate + settings.entropy * compute_entropy(log_probabilities).mean())


def compute_advantages(rewards: Tensor, batch_term: bool) -> Tensor:
    """Return `rewards` [b, group] standardized within each group, as in GRPO.

    With `batch_term`, as in DRPO, add the group's mean standardized over the batch.
    """
    advantages = _standardize_values(rewards)
    if batch_term:
        advantages += _standardize_values(rewards.mean(dim=1))[:, None]
    return advantages


def compute_entropy(log_probabilities: Tensor) -> Tensor:
    """Return the entropy [b] in nats of `log_probabilities` [b, a]."""
    return -(log_probabilities.exp() * log_probabilities).sum(dim=1)


def _standardize_values(values: Tensor) -> Tensor:
    centered = _center_values(values)
    deviation = centered.square().mean(dim=-1, keepdim=True).sqrt()
    return centered / torch.where(deviation > 0, deviation, 1)


def _center_values(values: Tensor) -> Tensor:
    # The floating-point mean of equal values may differ from them; their differences are 0.
    shifted = values - values[..., :1]
    return shifted - shifted.mean(dim=-1, keepdim=True)
