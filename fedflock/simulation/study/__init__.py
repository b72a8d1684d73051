"""Studies: methods x settings x seeds, each of them one simulated run."""
