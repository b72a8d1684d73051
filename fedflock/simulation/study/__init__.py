"""Studies, which compare methods by one simulated run for each method, setting and seed."""
