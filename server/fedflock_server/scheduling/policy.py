"""Runs the trained actor network in numpy, so that scheduling needs no torch."""

import numpy as np
from numpy.typing import NDArray

from fedflock_server.scheduling.episodes import WAIT, EpisodeBatch, Indices, Observation
from fedflock_server.scheduling.problem import ScheduledTask, ScheduleState, SchedulingProblem

Policy = dict[str, NDArray[np.float32]]


def action_logits(policy: Policy, observed: Observation) -> NDArray[np.float32]:
    """Return the logits of `ActorCriticNetworks.forward_actor`, with -inf for a masked action."""

    def layer(name: str, values: NDArray[np.float32]) -> NDArray[np.float32]:
        return values @ policy[f"{name}.weight"].T + policy[f"{name}.bias"]

    row, candidate = np.nonzero(observed.mask[:, :-1])
    hidden = np.tanh(
        layer("features", observed.features[row, candidate])
        + layer("context", observed.context)[row]
        + policy["pair.weight"][observed.actions[row, candidate]]
    )
    logits = np.where(observed.mask, 0, -np.inf).astype(np.float32)
    logits[row, candidate] = layer("score", np.tanh(layer("hidden", hidden)))[:, 0]
    return logits


def greedy_actions(policy: Policy, episodes: EpisodeBatch) -> Indices:
    observed = episodes.observe()
    columns = action_logits(policy, observed).argmax(axis=1)
    return np.asarray(observed.actions[np.arange(len(columns)), columns])


def plan_policy(
    problem: SchedulingProblem, situation: ScheduleState, policy: Policy
) -> list[ScheduledTask]:
    """Return the schedule that the policy would follow from now if every prediction were exact."""
    if len(policy["pair.weight"]) != problem.seconds.size:
        raise ValueError("the policy was trained for another number of tasks or clusters")
    episode = EpisodeBatch(problem, situation, problem.seconds[None])
    plan = []
    while episode.waiting.any():
        actions = greedy_actions(policy, episode)
        if actions[0] != WAIT:
            task, cluster = divmod(int(actions[0]), episode.clusters)
            now, seconds = float(episode.now[0]), float(episode.predicted[0, task, cluster])
            plan.append(ScheduledTask(task, cluster, now, now + seconds))
        episode.step(actions)
    return plan
