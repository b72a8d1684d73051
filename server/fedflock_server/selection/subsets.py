"""Two searches for the subset with the highest FedCSGA fitness (Haider et al., Eq. 7).

Both need more candidates than the cohort `size`, resources above 0, and a largest weight of 1.
"""

import math
from collections.abc import Sequence

import numpy as np

from fedflock_server.selection.ranking import Floats, Indices

_HALVINGS = 24
_LOG_SLOPE_LIMIT = 20.0


def fitness(resources: Floats, weights: Floats, subset: Sequence[int] | Indices) -> float:
    """Return the sum of the subset's resources times the mean of its weights (Eq. 7)."""
    return float(resources[subset].sum() * weights[subset].mean())


def crossover(first: Sequence[int], second: Sequence[int], cut: int) -> list[int]:
    """Join the first `cut` genes of one parent and the other's genes in order, without repeats."""
    return list(dict.fromkeys([*first[:cut], *second]))[: len(first)]


def mutate(genes: list[int], candidates: int, rng: np.random.Generator) -> list[int]:
    """Replace each gene, with probability 1 / length, by a candidate that is not among them."""
    genes = genes.copy()
    for place in np.flatnonzero(rng.random(len(genes)) < 1 / len(genes)):
        absent = np.ones(candidates, dtype=bool)
        absent[genes] = False
        genes[place] = int(np.flatnonzero(absent)[rng.integers(candidates - len(genes))])
    return genes


def genetic_search(
    resources: Floats,
    weights: Floats,
    size: int,
    rng: np.random.Generator,
    *,
    population: int,
    generations: int,
    parents: int,
    tournament: int,
) -> list[int]:
    """Return the fittest subset that the genetic algorithm finds (Algorithm 1, lines 15 to 31)."""

    def fittest_first(chromosomes: list[list[int]]) -> list[list[int]]:
        genes = np.array(chromosomes)
        scores = resources[genes].sum(axis=1) * weights[genes].mean(axis=1)
        return [chromosomes[i] for i in np.argsort(-scores, kind="stable")]

    candidates = len(resources)
    ranked = fittest_first(
        [rng.choice(candidates, size, replace=False).tolist() for _ in range(population)]
    )
    mates = parents if parents >= 2 else population
    for _ in range(generations):
        children: list[list[int]] = []
        while parents + len(children) < population:
            # The population is ranked, so a tournament's winners are its two lowest places.
            one, two = (ranked[i] for i in np.sort(rng.permutation(mates)[:tournament])[:2])
            cut = int(rng.integers(1, size + 1))
            children.append(mutate(crossover(one, two, cut), candidates, rng))
            children.append(mutate(crossover(two, one, cut), candidates, rng))
        ranked = fittest_first((ranked[:parents] + children)[:population])
    return ranked[0]


def sweep(
    resources: Floats, weights: Floats, size: int, rng: np.random.Generator
) -> tuple[list[int], float]:
    """Return a near-optimal subset, and an upper bound on the fitness of any subset.

    Fitness is A x B / size, with A and B sums over the subset. For any t > 0, A x B is at most
    (tA + B/t)^2 / 4, and the top scores by t x resource + weight / t maximise that sum. The bound
    is tight where tA = B/t, so bisect on t.
    """
    shuffled = rng.permutation(len(resources))  # This breaks ties at random.
    resources, weights = resources[shuffled], weights[shuffled]
    low, high = -_LOG_SLOPE_LIMIT, _LOG_SLOPE_LIMIT
    bound = math.inf
    sides: dict[bool, Indices] = {}
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        t = math.exp(middle)
        top = np.argpartition(t * resources + weights / t, -size)[-size:]
        a, b = t * resources[top].sum(), weights[top].sum() / t
        bound = min(bound, float(a + b) ** 2 / (4 * size))
        sides[bool(a > b)] = top
        low, high = (low, middle) if a > b else (middle, high)
    ends = list(sides.values())
    return shuffled[_best_blend(resources, weights, ends[0], ends[-1])].tolist(), bound


def _best_blend(resources: Floats, weights: Floats, start: Indices, end: Indices) -> Indices:
    """Return the fittest subset met while changing `start` into `end` one swap at a time.

    Where many devices are alike, the top scores jump from one kind to another as t crosses its
    best value, and a mixture beats both.
    """
    leaving, entering = np.setdiff1d(start, end), np.setdiff1d(end, start)
    a, b = (
        np.cumsum([column[start].sum(), *(column[entering] - column[leaving])])
        for column in (resources, weights)
    )
    swaps = int(np.argmax(a * b))
    return np.concatenate([np.setdiff1d(start, leaving[:swaps]), entering[:swaps]])
