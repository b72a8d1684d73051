"""The trained actor in numpy, so that making an assignment needs no torch."""

import numpy as np
from numpy.typing import NDArray

from fedflock_server.scheduling.episodes import WAIT, Episodes, View
from fedflock_server.scheduling.problem import Indices, Problem, Situation, Slot

Policy = dict[str, NDArray[np.float32]]


def scores(policy: Policy, view: View) -> NDArray[np.float32]:
    """The logits of `training.Networks.forward_actor`, with -inf for an illegal move."""

    def layer(name: str, values: NDArray[np.float32]) -> NDArray[np.float32]:
        return values @ policy[f"{name}.weight"].T + policy[f"{name}.bias"]

    row, offer = np.nonzero(view.legal[:, :-1])
    hidden = np.tanh(
        layer("features", view.features[row, offer])
        + layer("context", view.context)[row]
        + policy["pair.weight"][view.moves[row, offer]]
    )
    logits = np.where(view.legal, 0, -np.inf).astype(np.float32)
    logits[row, offer] = layer("score", np.tanh(layer("hidden", hidden)))[:, 0]
    return logits


def best_moves(policy: Policy, episodes: Episodes) -> Indices:
    view = episodes.view()
    moves: Indices = view.moves[np.arange(len(view.moves)), scores(policy, view).argmax(axis=1)]
    return moves


def plan_policy(problem: Problem, situation: Situation, policy: Policy) -> list[Slot]:
    """What the policy would do from here to the end, if every prediction came true."""
    if len(policy["pair.weight"]) != problem.seconds.size:
        raise ValueError("the policy was trained for another number of tasks or clusters")
    episode = Episodes(problem, situation, problem.seconds[None])
    plan = []
    while episode.waiting.any():
        moves = best_moves(policy, episode)
        if moves[0] != WAIT:
            task, cluster = divmod(int(moves[0]), episode.clusters)
            now = float(episode.now[0])
            plan.append(Slot(task, cluster, now, now + float(episode.predicted[0, task, cluster])))
        episode.play(moves)
    return plan
