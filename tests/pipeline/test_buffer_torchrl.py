"""TorchRL's losses take collected batches as they come."""

import pytest
import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl.data import Categorical
from torchrl.modules import MLP, ProbabilisticActor, QValueActor, TanhNormal, ValueOperator
from torchrl.objectives import DQNLoss, SACLoss, SoftUpdate

import headrace as hr
from tests.buffers import buffer

FORMS = pytest.mark.parametrize("form", [{}, {"n_step": 3, "gamma": 0.9}], ids=["1-step", "3-step"])


def collecting(env):
    torch.manual_seed(0)
    replay = buffer(256, shards=2, sampler=hr.Prioritized())
    return hr.Pipeline(env, buffer=replay, num_collectors=1, envs_per_collector=4, total_steps=256)


async def reweighted(pipe, loss, form):
    """A batch whose weights come from the loss's own errors."""
    await pipe.join()
    SoftUpdate(loss, tau=0.1)
    loss.make_value_estimator(gamma=0.9)
    batch = await pipe.sample(256, **form)
    loss(batch)
    await pipe.update_priority(batch["index"], batch["td_error"])
    batch = await pipe.sample(256, **form)
    assert len(batch["priority_weight"].unique()) > 50
    return batch


@FORMS
async def test_dqn_loss_is_the_weighted_n_step_error(form):
    async with collecting("CartPole-v1") as pipe:
        network = nn.Linear(4, 2)
        actor = QValueActor(network, in_keys=["observation"], spec=Categorical(2))
        loss = DQNLoss(actor, action_space="categorical", use_prioritized_weights=True)
        batch = await reweighted(pipe, loss, form)
    discount = batch.get("discount", 0.9 * ~batch["next", "terminated"])
    best = network(batch["next", "observation"]).amax(1, keepdim=True)
    chosen = network(batch["observation"]).gather(1, batch["action"][:, None])
    errors = (batch["next", "reward"] + discount * best - chosen)[:, 0] ** 2
    weights = batch["priority_weight"]
    assert torch.isclose(loss(batch)["loss"], (errors * weights).sum() / weights.sum(), rtol=1e-4)


@FORMS
async def test_sac_loss_gives_gradients(form):
    async with collecting("Pendulum-v1") as pipe:
        head = nn.Sequential(nn.Linear(3, 2), NormalParamExtractor())
        actor = ProbabilisticActor(
            TensorDictModule(head, ["observation"], ["loc", "scale"]),
            in_keys=["loc", "scale"],
            distribution_class=TanhNormal,
        )
        critic = ValueOperator(MLP(4, 1, num_cells=[8]), in_keys=["observation", "action"])
        loss = SACLoss(actor, critic, target_entropy=-1.0)
        losses = loss(await reweighted(pipe, loss, form))
    sum(losses[f"loss_{name}"] for name in ("actor", "qvalue", "alpha")).backward()
    assert all(
        p.grad.isfinite().all() and p.grad.any() for p in loss.parameters() if p.requires_grad
    )
