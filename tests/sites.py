"""Small tables in which one site's labels, or all labels, can be wrong."""

import csv

import numpy as np

CLASSES = ("<b>hot</b>", "constructor", "ok")


def write_sites(path, sizes, odd=None, noise=False, seed=0):
    """`sizes` are rows by site. At the site `odd`, each class has the inputs of the next one."""
    rng = np.random.default_rng(seed)
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["site", "heat", "shake", "fault"])
        for site, size in sizes.items():
            for number in rng.integers(3, size=size):
                inputs = rng.normal(4 * np.eye(3)[(number + (site == odd)) % 3, :2])
                writer.writerow([site, *inputs, CLASSES[rng.integers(3) if noise else number]])
    return str(path)


def sites_workflow(folder, odd=None, noise=False, dataset=None, **task):
    """Four simulated sites, of which `d` is the smallest."""
    path = write_sites(folder / "sites.csv", {"a": 210, "b": 210, "c": 210, "d": 140}, odd, noise)
    data = {"path": path, "label": "fault", "subject": "site", **(dataset or {})}
    usual = {"dataset": data, "model": "mlp", "selector": "random", "max_rounds": 3}
    return {"fleet": {"devices": 4, "partition": "natural"}, "tasks": {"pumps": usual | task}}
