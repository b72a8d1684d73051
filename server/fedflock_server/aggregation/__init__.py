"""How updates become the next model. To add a method, write its file and add one line here."""

from pkgutil import resolve_name

from fedflock_server.aggregation.base import AggregationRule, ServerOptimizer

AGGREGATION_RULES: dict[str, type[AggregationRule]] = {
    "mean": resolve_name(f"{__name__}.mean:Mean"),
    "robust": resolve_name(f"{__name__}.robust:Robust"),
}
SERVER_OPTIMIZERS: dict[str, type[ServerOptimizer]] = {
    "fedavg": resolve_name(f"{__name__}.fedavg:FedAvg"),
    "fedadam": resolve_name(f"{__name__}.fedadam:FedAdam"),
    "whitened": resolve_name(f"{__name__}.whitened:Whitened"),
}
