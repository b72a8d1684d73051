"""Everything that `fedflock serve` starts, and stops again in order."""

import asyncio
import gc
import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import dataclass
from pathlib import Path

import grpc
from grpc_health.v1 import health, health_pb2_grpc

from fedflock_common.code.manifest import fleet_id
from fedflock_common.errors import InputError
from fedflock_common.io.files import try_lock
from fedflock_common.wire.channels import server_options
from fedflock_common.wire.ports import stop_network
from fedflock_common.wire.v1 import gateway_pb2_grpc, jobs_pb2_grpc, operator_pb2_grpc
from fedflock_server.fleet.access.keys import open_keys
from fedflock_server.rpc.authentication import Authenticator
from fedflock_server.rpc.enrolment import Enrolment
from fedflock_server.rpc.gateway_service import GatewayService
from fedflock_server.rpc.large_fleets import connection_options
from fedflock_server.rpc.listener import Listener, ListenOptions, bind
from fedflock_server.service.devices import Devices
from fedflock_server.service.dispatcher import Dispatcher, JobOptions
from fedflock_server.service.home import Home
from fedflock_server.service.job_service import JobService
from fedflock_server.service.model_service import ModelService
from fedflock_server.service.operator_service import FleetOperatorService
from fedflock_server.service.page import page_application
from fedflock_server.service.queue import JobQueue, open_queue
from fedflock_server.service.registry import open_registry
from fedflock_server.service.relay import Relay
from fedflock_server.service.rollout import Rollout
from fedflock_server.service.standby_service import StandbyService
from fedflock_server.web.hosting import PageSocket

log = logging.getLogger("fedflock")


@dataclass(frozen=True)
class JobServer(Listener):
    """A started `fedflock serve`."""

    dispatcher: Dispatcher
    dispatching: asyncio.Task[None]
    """It ends only with an error."""


@asynccontextmanager
async def serving_jobs(
    folder: Path, endpoint: ListenOptions, options: JobOptions
) -> AsyncIterator[JobServer]:
    home = Home(folder.absolute())
    async with AsyncExitStack() as stack:
        try:
            lock = try_lock(home.state)
        except OSError as error:
            raise InputError(f"cannot use {folder} as --home: {error.strerror}") from error
        if lock is None:
            raise InputError(f"another fedflock is running in {folder}; choose another --home")
        stack.enter_context(closing(lock))
        queue = stack.enter_context(open_queue(home))
        keys = stack.enter_context(open_keys(_keys_folder(home, queue, endpoint.keys)))
        stack.callback(gc.set_threshold, *gc.get_threshold())
        for_fleet = connection_options(len(keys.registry.members))
        network = grpc.aio.server(options=server_options(endpoint.keepalive_s) + for_fleet)
        port, auth = bind(network, endpoint, keys.authority), Authenticator(keys)
        registry = stack.enter_context(open_registry(home, options.keep_models))
        devices = Devices(queue, keys.registry)
        rollout = Rollout(home, registry, devices)
        dispatcher = Dispatcher(home, queue, devices, rollout, options)
        dispatching = asyncio.create_task(dispatcher.run())
        stack.push_async_callback(asyncio.wait, [dispatching])
        stack.callback(dispatching.cancel)
        stack.push_async_callback(stop_network, network)
        server = JobServer(endpoint, port, keys, dispatcher, dispatching)

        Relay(dispatcher, auth, Enrolment(auth, keys.registry)).add_to(network)
        jobs = JobService(dispatcher, auth, fleet_id(keys.authority.certificate))
        jobs_pb2_grpc.add_JobServiceServicer_to_server(jobs, network)
        models = ModelService(home, rollout, auth)
        jobs_pb2_grpc.add_ModelServiceServicer_to_server(models, network)
        standby = StandbyService(dispatcher, auth)
        jobs_pb2_grpc.add_StandbyServiceServicer_to_server(standby, network)
        operator = FleetOperatorService(dispatcher, auth, server)
        operator_pb2_grpc.add_OperatorServiceServicer_to_server(operator, network)
        gateway_pb2_grpc.add_GatewayServiceServicer_to_server(GatewayService(auth, keys), network)
        health_pb2_grpc.add_HealthServicer_to_server(health.aio.HealthServicer(), network)
        if endpoint.page:
            page = stack.enter_context(PageSocket(endpoint.page, keys, endpoint.plaintext))
            await stack.enter_async_context(page.serving(page_application(dispatcher, page.secret)))
            log.info("watch it at %s", page.url)
        # Last, so that the caller has replaced the invite's file before a device can be refused.
        await network.start()
        try:
            server.write_credential(home.folder)
        except OSError as error:
            raise InputError(f"cannot write to {folder}: {error.strerror}") from error
        yield server


def _keys_folder(home: Home, queue: JobQueue, given: Path | None) -> Path:
    """A --keys folder is remembered, so that a start without the flag loses no device."""
    if given and not (given / "registry.db").exists():
        log.warning("%s holds no fleet's keys, so new ones are made there", given)
    if given:
        queue.save_setting("keys", str(given.absolute()))
        return given
    if not (saved := queue.setting("keys")):
        is_keys_folder = (home.folder / "registry.db").exists()
        return home.folder if is_keys_folder else home.state / "keys"
    if not Path(saved).is_dir():
        raise InputError(f"this fleet's keys were in {saved}, which is gone; name them with --keys")
    return Path(saved)
