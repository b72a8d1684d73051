"""A device whose every call is made by the test, for what the real agent would never send."""

import secrets

import grpc

from fedflock_common.tensors.weights import decode, encode
from fedflock_common.wire.channels import DEVICE_KEY, TOKEN_KEY, dial
from fedflock_common.wire.transfer import describe
from fedflock_common.wire.v1 import fleet_pb2 as pb
from fedflock_common.wire.v1.fleet_pb2_grpc import FleetServiceStub
from fedflock_common.wire.v1.work_pb2 import STATUS_DONE, Report

HOLDING = pb.Holding(samples=100, seconds_per_sample=[1e-4])


def credentials(device, token):
    return (DEVICE_KEY, device.encode()), (TOKEN_KEY, token)


async def refusal(call):
    """The code and the reason with which a call of any kind fails."""
    try:
        await (call.read() if hasattr(call, "read") else call)
    except grpc.aio.AioRpcError as error:
        return error.code().name, error.details()
    raise AssertionError("the call was let through")


class Puppet:
    def __init__(self, channel):
        self.channel, self.stub = channel, FleetServiceStub(channel)
        self.token = secrets.token_bytes(32)

    @classmethod
    async def dial(cls, field):
        return cls(await field.stack.enter_async_context(dial(field.invite, field.address)))

    @classmethod
    async def joined(cls, field, name, shard_summary=HOLDING):
        puppet = await cls.dial(field)
        await puppet.enrol(field.invite.secret, name)
        await puppet.join(shard_summary)
        return puppet

    async def enrol(self, secret, name):
        answer = await self.stub.Enrol(pb.EnrolRequest(secret=secret, token=self.token, name=name))
        self.metadata = credentials(answer.device, self.token)
        return answer.device

    async def join(self, shard_summary=HOLDING):
        self.session = self.stub.Session(metadata=self.metadata)
        await self.session.write(pb.SessionRequest(join=pb.Join(holdings={"task": shard_summary})))
        assert (await self.session.read()).HasField("welcome")

    async def next_order(self):
        """None once the run is over."""
        while not (message := await self.session.read()).HasField("finish"):
            if message.HasField("order"):
                return message.order
        return None

    async def download(self, order):
        call, model = self.stub.Download(metadata=self.metadata), b""
        while len(model) < order.model.size:
            await call.write(pb.DownloadRequest(order=order.id, received=len(model)))
            model += (await call.read()).piece
        call.cancel()
        return decode(model)

    async def upload(self, order, update, announced=None, **report):
        """The name of the call's status. `update` is weights, or any bytes."""
        blob = update if isinstance(update, bytes) else encode(update)
        header = pb.UploadHeader(
            report=Report(order=order.id, status=STATUS_DONE, **report),
            update=announced or describe(blob),
            resume=True,  # so that the server answers before any piece is written
        )
        call = self.stub.Upload(metadata=self.metadata)
        try:
            await call.write(pb.UploadRequest(header=header))
            if rest := blob[(await call.read()).received :]:
                await call.write(pb.UploadRequest(piece=rest))
            while await call.read() is not grpc.aio.EOF:
                pass
        except grpc.aio.AioRpcError as error:
            return error.code().name
        return "OK"
