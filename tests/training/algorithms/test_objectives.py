import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from training.algorithms.objectives import (
    compute_advantages,
    compute_expectation_losses,
    compute_sampled_losses,
)
from training.models.policy import apply_traf
from training.settings import TrainingSettings

GROUPS = torch.tensor([[0.9, 0.8, 0.7], [0.4, 0.3, 0.2]])


def test_drpo_adds_the_group_mean_standardized_over_the_batch():
    expected = [[2.22, 1, -0.22], [0.22, -1, -2.22]]
    np.testing.assert_allclose(compute_advantages(GROUPS, batch_term=True), expected, atol=0.005)


def test_grpo_standardizes_within_each_group():
    expected = [[1.22, 0, -1.22]] * 2
    np.testing.assert_allclose(compute_advantages(GROUPS, batch_term=False), expected, atol=0.005)


def test_seven_equal_float32_rewards_have_an_advantage_of_exactly_zero():
    assert compute_advantages(torch.full((1, 7), 0.7), batch_term=False).tolist() == [[0] * 7]


@given(st.floats(-3, 3, width=32), st.integers(1, 9), st.integers(2, 64))
def test_constant_rewards_have_zero_advantage(reward, groups, size):
    assert not compute_advantages(torch.full((groups, size), reward), batch_term=True).any()


def test_traf_mixes_each_objectives_logits_with_those_of_related_ones():
    logits, vectors, gates = torch.randn(1, 3, 7), torch.randn(1, 3, 4), torch.rand(1, 3, 1)
    z, v, g = logits[0].numpy(), vectors[0].numpy(), gates[0].numpy()
    for i, adjusted in enumerate(apply_traf(logits, vectors, gates)[0]):
        relation = np.exp([v[i] @ v[j] for j in range(3)])
        mixed = sum(relation[j] * z[j] for j in range(3)) / relation.sum()
        np.testing.assert_allclose(adjusted, g[i] * z[i] + mixed, atol=1e-5)


def test_expected_reward_loss_has_exact_gradient():
    logits, rewards = torch.tensor([[0.5, 0, -1]], requires_grad=True), torch.tensor([[1.0, 3, 2]])
    settings = TrainingSettings(entropy=0)
    (loss,) = compute_expectation_losses(lambda: logits.log_softmax(1), rewards, settings)
    loss.backward()
    p = logits.detach().softmax(1)
    np.testing.assert_allclose(-logits.grad, p * (rewards - (p * rewards).sum()), atol=1e-6)


@pytest.mark.parametrize(("logit_shift", "has_gradient"), [(0.1, True), (2.0, False)])
def test_probability_ratio_is_clipped_outside_clip_range(logit_shift, has_gradient):
    torch.manual_seed(0)
    logits = torch.zeros(1, 2, requires_grad=True)
    settings = TrainingSettings(method="grpo", entropy=0)
    losses = compute_sampled_losses(
        lambda: logits.log_softmax(1), torch.tensor([[0.0, 1.0]]), settings
    )
    next(losses)
    logits.data[0, 1] = logit_shift
    next(losses).backward()
    assert (logits.grad[0, 1] < 0) == has_gradient
