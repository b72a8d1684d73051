"""Train the scheduling policy for one problem with MaskablePPO."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
import torch._dynamo  # Adam would import it at first use, adding a second to the planning time.
from sb3_contrib import MaskablePPO
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from stable_baselines3.common.logger import Logger
from torch import Tensor, nn

from fedflock_common.config.seeds import derive_rng, derive_seed
from fedflock_server.scheduling.environment import SchedulingEnv
from fedflock_server.scheduling.episodes import FEATURES
from fedflock_server.scheduling.policy import Policy, greedy_actions
from fedflock_server.scheduling.problem import SchedulingProblem

EPISODES = 128
STEPS_PER_UPDATE = 16 * EPISODES
WIDTH = 32
LEARNING_RATE = 5e-3
ENTROPY_WEIGHT = 0.05


def train_policy(problem: SchedulingProblem, seed: int, steps: int | None = None) -> Policy:
    """Return the best actor seen in `steps` steps, rounded up to whole updates (0: untrained)."""
    if steps is None:
        steps = 3 * STEPS_PER_UPDATE * min(max(len(problem.parents), 4), 20)
    updates = -(-steps // STEPS_PER_UPDATE)
    with _seeded_on_one_thread(seed):
        model = build_model(problem, seed)
        best, best_s = actor_weights(model), np.inf
        for update in range(updates):
            # Explore at first, then settle on one schedule.
            model.ent_coef = ENTROPY_WEIGHT * (1 - update / updates)
            model.learn(STEPS_PER_UPDATE, reset_num_timesteps=False)
            policy = actor_weights(model)
            if (seconds := _mean_makespan(problem, policy, seed)) <= best_s:
                best, best_s = policy, seconds
    return best


def build_model(problem: SchedulingProblem, seed: int) -> MaskablePPO:
    env = SchedulingEnv(problem, EPISODES, derive_rng(seed, "scheduler episodes"))
    sizes = [problem.seconds.size, env.observed.features.shape[1], env.observed.context.shape[1]]
    model = MaskablePPO(
        _ActorCritic,
        env,
        learning_rate=LEARNING_RATE,
        n_steps=STEPS_PER_UPDATE // EPISODES,
        batch_size=512,
        n_epochs=3,
        gamma=1.0,
        gae_lambda=0.9,
        policy_kwargs={"net_arch": sizes, "ortho_init": False},
        device="cpu",
    )
    model.set_logger(Logger(None, []))  # The default one leaves a temporary folder behind.
    model.policy.action_net = nn.Identity()  # `forward_actor` already gives the logits.
    return model


def actor_weights(model: MaskablePPO) -> Policy:
    actor = model.policy.get_submodule("mlp_extractor.actor")
    return {name: weight.numpy().copy() for name, weight in actor.state_dict().items()}


def _mean_makespan(problem: SchedulingProblem, policy: Policy, seed: int) -> float:
    """Evaluate the greedy policy on fixed episodes, a third of which have no prediction error."""
    episodes = SchedulingEnv(problem, 32, derive_rng(seed, "scheduler trial")).episodes
    while not episodes.done.all():
        episodes.step(greedy_actions(policy, episodes))
    return float(episodes.now.mean())


class ActorCriticNetworks(nn.Module):
    """PPO's networks: a critic, and an actor that scores each action against 0 for waiting."""

    def __init__(self, pairs: int, candidates: int, context: int) -> None:
        super().__init__()
        self.latent_dim_pi, self.latent_dim_vf = candidates + 1, 2 * WIDTH
        self._sizes = [candidates, candidates * FEATURES, context]
        self.actor = nn.ModuleDict(
            {
                "features": nn.Linear(FEATURES, WIDTH),
                "context": nn.Linear(context, WIDTH),
                "pair": nn.Embedding.from_pretrained(torch.zeros(pairs, WIDTH), freeze=False),
                "hidden": nn.Linear(WIDTH, WIDTH),
                "score": nn.Linear(WIDTH, 1),
            }
        )
        self.critic = nn.Sequential(
            nn.Linear(context, 2 * WIDTH), nn.Tanh(), nn.Linear(2 * WIDTH, 2 * WIDTH), nn.Tanh()
        )

    def forward(self, observation: Tensor) -> tuple[Tensor, Tensor]:
        return self.forward_actor(observation), self.forward_critic(observation)

    def forward_actor(self, observation: Tensor) -> Tensor:
        pairs, features, context = observation.split(self._sizes, dim=1)
        row, candidate = torch.nonzero(pairs >= 0, as_tuple=True)
        hidden = torch.tanh(
            self.actor["features"](features.unflatten(1, (-1, FEATURES))[row, candidate])
            + self.actor["context"](context).index_select(0, row)
            + self.actor["pair"](pairs[row, candidate].long())
        )
        score = self.actor["score"](torch.tanh(self.actor["hidden"](hidden)))[:, 0]
        return torch.zeros(len(pairs), self.latent_dim_pi).index_put((row, candidate), score)

    def forward_critic(self, observation: Tensor) -> Tensor:
        latent: Tensor = self.critic(observation[:, -self._sizes[-1] :])
        return latent


class _ActorCritic(MaskableActorCriticPolicy):
    """The Stable-Baselines3 policy class that uses `ActorCriticNetworks` as its extractor."""

    def _build_mlp_extractor(self) -> None:
        self.add_module("mlp_extractor", ActorCriticNetworks(*self.net_arch))


@contextmanager
def _seeded_on_one_thread(seed: int) -> Iterator[None]:
    """Seed torch's and numpy's global generators, which SB3 uses, and restore them afterwards."""
    threads, numpy_state = torch.get_num_threads(), np.random.get_state()
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.set_num_threads(1)
        torch.default_generator.manual_seed(derive_seed(seed, "scheduler weights"))
        np.random.seed(derive_seed(seed, "scheduler batches") % 2**32)
        try:
            yield
        finally:
            torch.set_num_threads(threads)
            np.random.set_state(numpy_state)
