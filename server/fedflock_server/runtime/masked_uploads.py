"""The runtime's part in secure aggregation: the size of a masked upload, and the sum of several."""

from collections.abc import Callable

from fedflock_common.errors import PeerError
from fedflock_common.privacy.masking import encoding
from fedflock_common.privacy.masking.layout import UPLOAD, Layout
from fedflock_common.tensors.weights import Weights
from fedflock_common.wire.orders import Order
from fedflock_common.wire.v1.masking_pb2 import MaskingRequest
from fedflock_server.jobs.global_model import ReadUpdate
from fedflock_server.jobs.model_version import ModelVersion
from fedflock_server.jobs.run import Run
from fedflock_server.runtime.interfaces import Dispatch
from fedflock_server.state.commands import Ask, OpenSum
from fedflock_server.state.events import SumOpened

OpenedSum = tuple[SumOpened, dict[int, ReadUpdate]]
"""The event, and by order the update that takes the place of each masked one."""


class MaskedUploads:
    """Executes `Ask` and `OpenSum`."""

    def __init__(self, run: Run, updates: dict[int, ReadUpdate]) -> None:
        """`updates` are the runtime's, by order."""
        self._run, self._updates = run, updates
        self._last_cohort: tuple[MaskingRequest | None, int] = None, 0
        """A cohort's devices are sent the same request one after another."""

    def request(self, command: Ask, dispatch: Dispatch | None) -> MaskingRequest:
        """Return the message to send. If it names the cohort, the dispatch learns its size."""
        request = command.request
        if request.HasField("cohort") and dispatch and dispatch.order.id == command.order:
            if self._last_cohort[0] is not request:
                like = _summed(dispatch.order, dispatch.version)
                layout = Layout(like, request.cohort, dispatch.order.work == "sum again")
                self._last_cohort = request, layout.upload_bytes
            dispatch.masked_bytes = self._last_cohort[1]
        message = MaskingRequest(order=command.order)
        message.MergeFrom(request)
        return message

    def opener(self, command: OpenSum) -> Callable[[], OpenedSum]:
        """Take the uploads, and return the slow part, which may run on any thread."""
        order, opening = command.orders[0], command.opening
        base = _summed(
            order, self._run.builder.model_version(order.task, command.version).for_training
        )
        uploads = [self._updates.pop(each.id, _discarded) for each in command.orders]

        def open_sum() -> OpenedSum:
            weights = [member.weight for member in opening.cohort.members]
            share = sum(weights[index] for index in opening.survivors) / sum(weights)
            try:
                layout = Layout(base, opening.cohort, order.work == "sum again")
                masked = (read()[UPLOAD] for read in uploads)
                totals = encoding.sum_uploads(masked, layout, opening.masks())
                decoded = encoding.decode(totals, base, layout, share)
            except PeerError as error:
                return SumOpened(order.task, problem=str(error)), {}
            event = SumOpened(order.task, decoded.mean is not None, decoded.peaks, decoded.counters)
            if not (mean := decoded.mean):
                return event, {}
            ids = [(each.masking and each.masking.repeats) or each.id for each in command.orders]
            return event, dict.fromkeys(ids, lambda: mean)

        return open_sum


def _summed(order: Order, version: ModelVersion) -> Weights:
    """An evaluation sums only counters."""
    return {} if order.work == "evaluate" else version.weights


def _discarded() -> Weights:
    raise PeerError("a device withdrew its upload")
