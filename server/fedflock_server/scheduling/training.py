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
from fedflock_server.scheduling.policy import Policy, best_moves
from fedflock_server.scheduling.problem import Problem

EPISODES = 128
STEPS_PER_UPDATE = 16 * EPISODES
WIDTH = 32
LEARNING_RATE = 5e-3
ENTROPY_WEIGHT = 0.05


def train_policy(problem: Problem, seed: int, steps: int | None = None) -> Policy:
    """The best actor seen in `steps` moves, rounded up to whole updates. 0 leaves it untrained."""
    if steps is None:
        steps = default_steps(problem)
    updates = -(-steps // STEPS_PER_UPDATE)
    with _seeded_on_one_thread(seed):
        model = build_model(problem, seed)
        best, best_s = actor_weights(model), np.inf
        for update in range(updates):
            # Explore at first, then settle on one schedule.
            model.ent_coef = ENTROPY_WEIGHT * (1 - update / updates)
            model.learn(STEPS_PER_UPDATE, reset_num_timesteps=False)
            policy = actor_weights(model)
            if (seconds := _trial_seconds(problem, policy, seed)) <= best_s:
                best, best_s = policy, seconds
    return best


def default_steps(problem: Problem) -> int:
    return 3 * STEPS_PER_UPDATE * min(max(len(problem.parents), 4), 20)


def build_model(problem: Problem, seed: int) -> MaskablePPO:
    env = SchedulingEnv(problem, EPISODES, derive_rng(seed, "scheduler episodes"))
    offers, context = env.view.features.shape[1], env.view.context.shape[1]
    model = MaskablePPO(
        _ActorCritic,
        env,
        learning_rate=LEARNING_RATE,
        n_steps=STEPS_PER_UPDATE // EPISODES,
        batch_size=512,
        n_epochs=3,
        gamma=1.0,
        gae_lambda=0.9,
        policy_kwargs={"net_arch": [problem.seconds.size, offers, context], "ortho_init": False},
        device="cpu",
    )
    model.set_logger(Logger(None, []))  # The default one leaves a temporary folder behind.
    model.policy.action_net = nn.Identity()  # `forward_actor` already gives the logits.
    return model


def actor_weights(model: MaskablePPO) -> Policy:
    actor = model.policy.get_submodule("mlp_extractor.actor")
    return {name: weight.numpy().copy() for name, weight in actor.state_dict().items()}


def _trial_seconds(problem: Problem, policy: Policy, seed: int) -> float:
    """The greedy policy's mean makespan on fixed episodes, a third of them free of error."""
    episodes = SchedulingEnv(problem, 32, derive_rng(seed, "scheduler trial")).episodes
    while not episodes.over.all():
        episodes.play(best_moves(policy, episodes))
    return float(episodes.now.mean())


class Networks(nn.Module):
    """The actor scores each offer with the same weights, against a score of 0 for waiting."""

    def __init__(self, pairs: int, offers: int, context: int) -> None:
        super().__init__()
        self.latent_dim_pi, self.latent_dim_vf = offers + 1, 2 * WIDTH
        self._sizes = [offers, offers * FEATURES, context]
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
        row, offer = torch.nonzero(pairs >= 0, as_tuple=True)
        hidden = torch.tanh(
            self.actor["features"](features.unflatten(1, (-1, FEATURES))[row, offer])
            + self.actor["context"](context).index_select(0, row)
            + self.actor["pair"](pairs[row, offer].long())
        )
        score = self.actor["score"](torch.tanh(self.actor["hidden"](hidden)))[:, 0]
        return torch.zeros(len(pairs), self.latent_dim_pi).index_put((row, offer), score)

    def forward_critic(self, observation: Tensor) -> Tensor:
        latent: Tensor = self.critic(observation[:, -self._sizes[-1] :])
        return latent


class _ActorCritic(MaskableActorCriticPolicy):
    def _build_mlp_extractor(self) -> None:
        self.add_module("mlp_extractor", Networks(*self.net_arch))


@contextmanager
def _seeded_on_one_thread(seed: int) -> Iterator[None]:
    """SB3 draws from torch's and numpy's global generators: put both back afterwards."""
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
