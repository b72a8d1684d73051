"""`Episodes` as a Stable-Baselines3 vector environment with Gymnasium spaces."""

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices, VecEnvStepReturn

from fedflock_server.scheduling.episodes import Episodes, View
from fedflock_server.scheduling.heft import plan_heft
from fedflock_server.scheduling.problem import Flags, Problem, Situation, makespan

# The largest sigma of the log-normal errors that the policy trains under.
REFIT_SIGMA = 0.3  # a refitted matrix against the first: the policy sees this error
ENDING_SIGMA = 0.2  # a real duration against its prediction: the policy does not


class SchedulingEnv(VecEnv):
    """One numpy call steps every episode. Errors grow with the row, and row 0 has none."""

    def __init__(self, problem: Problem, count: int, rng: np.random.Generator) -> None:
        self._rng = rng
        self._spread = np.linspace(-0.5, 1, count).clip(0)[:, None, None]
        error = rng.lognormal(0, REFIT_SIGMA * self._spread, (count, *problem.seconds.shape))
        self.episodes = Episodes(problem, Situation(), problem.seconds * error)
        self._heft_s = makespan(plan_heft(problem, Situation())) or 1.0
        self.render_mode = None
        size = self.reset().shape[1]
        super().__init__(
            count, spaces.Box(-np.inf, np.inf, (size,)), spaces.Discrete(self.view.legal.shape[1])
        )

    def reset(self) -> NDArray[np.float32]:
        return self._restart(np.ones(len(self._spread), dtype=np.bool_))

    def _restart(self, rows: Flags) -> NDArray[np.float32]:
        predicted = self.episodes.predicted[rows]
        error = self._rng.lognormal(0, ENDING_SIGMA * self._spread[rows], predicted.shape)
        self.episodes.actual[rows] = predicted * error
        self.episodes.restart(rows)
        self.view = self.episodes.view()
        return flatten(self.view)

    def step_async(self, actions: NDArray[np.intp]) -> None:
        self._moves = self.view.moves[np.arange(self.num_envs), actions]

    def step_wait(self) -> VecEnvStepReturn:
        """The reward is minus the growth of time passed + a bound on the time still needed.

        Over an episode that is minus the makespan, plus a constant, in tenths of HEFT's. Unlike
        the time passed alone, it charges for a bad move at once.
        """
        before = self.episodes.now + self.view.bound_s
        self.episodes.play(self._moves)
        now, over = self.episodes.now.copy(), self.episodes.over
        observation = self._restart(over)
        reward = 10 * (before - now - self.view.bound_s * ~over) / self._heft_s
        return observation, reward, over, [{}] * self.num_envs

    def action_masks(self) -> Flags:
        return self.view.legal

    # The rest is what VecEnv asks of a wrapper around separate environments.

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


def flatten(view: View) -> NDArray[np.float32]:
    """Each offer's pair (-1 if there is none), then the offers' features, then the context."""
    pairs = np.where(view.legal, view.moves, -1)[:, :-1]
    return np.hstack([pairs, view.features.reshape(len(pairs), -1), view.context], dtype=np.float32)
