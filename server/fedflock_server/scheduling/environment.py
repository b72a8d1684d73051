"""`EpisodeBatch` as a Stable-Baselines3 vector environment with Gymnasium spaces."""

from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices, VecEnvStepReturn

from fedflock_server.scheduling.episodes import EpisodeBatch, Observation
from fedflock_server.scheduling.heft import plan_heft
from fedflock_server.scheduling.problem import Flags, ScheduleState, SchedulingProblem, makespan

# The largest sigma of the log-normal errors that the policy trains under.
REFIT_SIGMA = 0.3  # of a refitted time matrix against the first; the policy observes it
DURATION_SIGMA = 0.2  # of an actual duration against its prediction; the policy cannot observe it


class SchedulingEnv(VecEnv):
    """The vectorised reinforcement-learning environment in which PPO learns to schedule tasks."""

    def __init__(self, problem: SchedulingProblem, count: int, rng: np.random.Generator) -> None:
        self._rng = rng
        # Prediction errors grow with the episode's index, and episode 0 has none.
        self._noise_scale = np.linspace(-0.5, 1, count).clip(0)[:, None, None]
        error = rng.lognormal(0, REFIT_SIGMA * self._noise_scale, (count, *problem.seconds.shape))
        self.episodes = EpisodeBatch(problem, ScheduleState(), problem.seconds * error)
        self._heft_s = makespan(plan_heft(problem, ScheduleState())) or 1.0
        self.render_mode = None
        size = self.reset().shape[1]
        action_space: spaces.Space[Any] = spaces.Discrete(self.observed.mask.shape[1])
        super().__init__(count, spaces.Box(-np.inf, np.inf, (size,)), action_space)

    def reset(self) -> NDArray[np.float32]:
        return self._restart(np.ones(len(self._noise_scale), dtype=np.bool_))

    def _restart(self, rows: Flags) -> NDArray[np.float32]:
        predicted = self.episodes.predicted[rows]
        error = self._rng.lognormal(0, DURATION_SIGMA * self._noise_scale[rows], predicted.shape)
        self.episodes.actual[rows] = predicted * error
        self.episodes.restart(rows)
        self.observed = self.episodes.observe()
        return flatten(self.observed)

    def step_async(self, actions: NDArray[np.intp]) -> None:
        self._actions = self.observed.actions[np.arange(self.num_envs), actions]

    def step_wait(self) -> VecEnvStepReturn:
        """Step every episode. The reward is minus the growth of (elapsed time + `bound_s`).

        Over an episode that is minus the makespan, plus a constant, in tenths of HEFT's. Unlike
        elapsed time alone, it penalises a bad action at once.
        """
        before = self.episodes.now + self.observed.bound_s
        self.episodes.step(self._actions)
        now, done = self.episodes.now.copy(), self.episodes.done
        observation = self._restart(done)
        reward = 10 * (before - now - self.observed.bound_s * ~done) / self._heft_s
        return observation, reward, done, [{}] * self.num_envs

    def action_masks(self) -> Flags:
        return self.observed.mask

    # VecEnv requires the methods below, which are meant for a wrapper of separate environments.

    def env_method(
        self, method_name: str, *args: object, indices: VecEnvIndices = None, **kwargs: object
    ) -> list[object]:
        return list(getattr(self, method_name)(*args, **kwargs))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[object]:
        return [getattr(self, attr_name)] * self.num_envs

    def set_attr(self, attr_name: str, value: object, indices: VecEnvIndices = None) -> None:
        setattr(self, attr_name, value)

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        return [False] * self.num_envs

    def close(self) -> None:
        """There is nothing to release."""


def flatten(observed: Observation) -> NDArray[np.float32]:
    """Concatenate the candidates' actions (-1 where masked), their features and the context."""
    pairs = np.where(observed.mask, observed.actions, -1)[:, :-1]
    features = observed.features.reshape(len(pairs), -1)
    return np.hstack([pairs, features, observed.context], dtype=np.float32)
