"""Turns orders that are about to be sent into the orders of one masked sum."""

from collections.abc import Sequence
from dataclasses import replace

from fedflock_common.privacy.masking import rules
from fedflock_common.tensors.codecs import Codec
from fedflock_common.wire.orders import Masking, Order
from fedflock_server.fleet.assignment import Assignment
from fedflock_server.fleet.measurements import samples_asked
from fedflock_server.rounds.task import TaskRun


def mask_orders(
    task: TaskRun, assignments: Sequence[Assignment], keys_after_work: bool = False
) -> dict[str, float]:
    """Call it in the step that made the assignments. Returns each device's effort.

    The orders are changed so that devices accept them: all get the same model, and none gets work
    that would drown out the others'.
    """
    masking = Masking(sum=next(task.order_ids), keys_after_work=keys_after_work)
    orders = [each.order for each in assignments]
    codec, has_budgets = _shared_codec(orders), any(order.samples for order in orders)
    for index, each in enumerate(assignments):
        held = task.state.devices[each.device].shards[task.name].samples
        samples = samples_asked(each.order, min(held, task.spec.max_samples)) if has_budgets else 0
        orders[index] = replace(each.order, masking=masking, codec=codec, samples=samples)
    most = 0.999 * rules.most_effort([rules.effort(order) for order in orders])
    for index, order in enumerate(orders):
        if (excess := rules.effort(order) / most) > 1:
            rate = {"learning_rate": order.training.learning_rate / excess}
            orders[index] = replace(order, training=order.training.model_copy(update=rate))
    task.roster.amend(assignments, orders)
    return {each.device: rules.effort(each.order) for each in assignments}


def order_second_sum(task: TaskRun, first: Sequence[Assignment], now: float) -> list[Assignment]:
    """Have these devices, which are idle, mask the updates of their first orders again."""
    number, again = next(task.order_ids), []
    for each in first:
        masking = Masking(sum=number, repeats=each.order.id)
        again.append(task.send(each.device, "sum again", each.allowed_s, now, masking=masking))
    return again


def _shared_codec(orders: Sequence[Order]) -> Codec:
    """Only the download has a codec: the smallest that any of the devices would have had."""
    codecs = {order.codec for order in orders}
    return "8bit" if codecs & {"8bit", "topk"} else "16bit" if "16bit" in codecs else "none"
