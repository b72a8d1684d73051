"""Who may read the page, and where it is."""

import asyncio
import base64
import json
import re
import socket
import ssl
from contextlib import asynccontextmanager, closing
from datetime import timedelta

import aiohttp
import grpc
import pytest

from fedflock_common.errors import InputError
from fedflock_common.wire.channels import SERVER_NAME, TOKEN_KEY, dial
from fedflock_common.wire.join_tokens import OPERATOR_FILE, format_join_token
from fedflock_common.wire.v1.operator_pb2 import StatusRequest
from fedflock_common.wire.v1.operator_pb2_grpc import OperatorServiceStub
from fedflock_common.wire.v1.work_pb2 import Readings
from fedflock_server.fleet.access import authority
from fedflock_server.rpc import operator_service
from fedflock_server.rpc.transport import DeviceSession
from fedflock_server.state.events import Joined
from fedflock_server.web import monitor, site
from fedflock_server.web.site import PageOptions
from tests.server.rpc.harness import Field, ScriptedWorker, until, workflow

ROUTES = ("/", "/view", "/rounds/1", "/metrics")
LOOPBACK = PageOptions("127.0.0.1:0")


@asynccontextmanager
async def served(folder, page, settings=None):
    field = Field(folder)
    try:
        await field.serve(settings or workflow(), page=page)
        yield field
    finally:
        await field.close()


async def ask(field, route, method="GET", **options):
    scheme, _, port = field.server.monitor.page.split(":")
    url = f"{scheme}://127.0.0.1:{port}{route}"
    async with aiohttp.ClientSession() as session, session.request(method, url, **options) as reply:
        return reply.status, await reply.text()


async def statuses(field, **options):
    return {(await ask(field, route, **options))[0] for route in ROUTES}


@pytest.mark.parametrize("page", [LOOPBACK, PageOptions("0.0.0.0:0", open=True)])
def test_with_no_credential_it_is_read_only_and_answers_only_to_loopback_names(tmp_path, page):
    async def check():
        async with served(tmp_path, page) as field:
            for host in ("127.0.0.1:1", "localhost", "[::1]:7462"):
                assert await statuses(field, headers={"Host": host}) == {200}
            for host in ("rebound.example", "127.0.0.1.example:80", "localhost.example", "["):
                assert await statuses(field, headers={"Host": host}) <= {400, 403}
            assert await statuses(field, method="POST") == {405}
            for route in ("/state/operator", "/rounds/-1", "/rounds/" + "9" * 30):
                assert (await ask(field, route))[0] == 404

    asyncio.run(check())


def test_elsewhere_it_needs_the_operators_credential_over_tls(tmp_path):
    async def check():
        async with served(tmp_path, PageOptions("0.0.0.0:0")) as field:
            trust = ssl.create_default_context(cadata=field.invite.authority)
            trust.verify_flags |= ssl.VERIFY_X509_STRICT
            tls = {"ssl": trust, "server_hostname": SERVER_NAME}
            secret = (field.out / OPERATOR_FILE).read_text().strip()
            basic = base64.b64encode(f"anyone:{secret}".encode()).decode()
            assert await statuses(field, **tls) == {401}
            for offered, expected in {
                f"Bearer {secret}": 200,
                f"Basic {basic}": 200,
                f"Bearer {format_join_token(field.invite)}": 401,
                "Basic !": 401,
                "Basic /w==": 401,
            }.items():
                assert await statuses(field, headers={"Authorization": offered}, **tls) == {
                    expected
                }

    asyncio.run(check())


def test_the_pages_certificate_is_renewed_apart_from_the_fleets(tmp_path, monkeypatch):
    def expiry(field, port, protocol):
        trust = ssl.create_default_context(cadata=field.invite.authority)
        trust.set_alpn_protocols([protocol])
        plain = socket.create_connection(("127.0.0.1", port))
        with trust.wrap_socket(plain, server_hostname=SERVER_NAME) as connection:
            return ssl.cert_time_to_seconds(connection.getpeercert()["notAfter"])

    async def check():
        async with served(tmp_path, PageOptions("0.0.0.0:0")) as field:
            page = int(field.server.monitor.page.rpartition(":")[2])
            later = authority._now() + timedelta(days=400)
            monkeypatch.setattr(authority, "_now", lambda: later)
            for listener in ((page, "http/1.1"), (field.server.port, "h2")):
                assert await asyncio.to_thread(expiry, field, *listener) > later.timestamp()

    asyncio.run(check())


def test_a_taken_port_is_an_error_only_if_it_was_asked_for(tmp_path, monkeypatch):
    async def check(port):
        async with served(tmp_path, PageOptions()) as field:
            assert not field.server.monitor.page.endswith(f":{port}")
            assert await statuses(field) == {200}
        with pytest.raises(InputError, match="already in use; see --page"):
            async with served(tmp_path, PageOptions(f"127.0.0.1:{port}")):
                pass

    with closing(socket.create_server(("127.0.0.1", 0))) as taken:
        monkeypatch.setattr(site, "PAGE_PORT", port := taken.getsockname()[1])
        asyncio.run(check(port))


def test_many_readers_share_one_view_until_the_run_ends(tmp_path, monkeypatch):
    monkeypatch.setattr(monitor, "_SHORTEST_S", 3600)
    monkeypatch.setattr(site, "_MAX_LAST_POLL_S", 0)

    async def check():
        async with served(tmp_path, LOOPBACK, workflow(max_rounds=2)) as field:
            worker = field.device("pi", ScriptedWorker(free_rounds=1)).worker
            await until(lambda: field.rounds and len(worker.received) == 2)
            replies = await asyncio.gather(*(ask(field, "/view") for _ in range(20)))
            ((_, text),) = set(replies)
            laps = json.loads(text)["laps"]
            assert [(lap["round"], lap["under_way"]) for lap in laps] == [(1, False), (2, True)]
            worker.release()
            await field.server.finish()
            assert json.loads((await ask(field, "/view"))[1])["status"]["status"] == "completed"

    asyncio.run(check())


def test_a_task_that_fails_on_every_device_is_reported_with_the_cause(tmp_path):
    def script(order, weights):
        raise RuntimeError("<b>out of memory")

    async def check():
        async with served(tmp_path, None) as field:
            field.device("pi", ScriptedWorker(script=script))
            assert (await field.server.finish()).status == "failed"

    asyncio.run(check())
    report = (tmp_path / "out/report.html").read_text()
    assert re.search("A task failed.*on every device: .*&lt;b&gt;out of memory", report)


def test_a_devices_temperature_reaches_the_metrics_unless_it_is_no_number(tmp_path):
    async def check():
        async with served(tmp_path, LOOPBACK, workflow(3)) as field:
            transport = field.server.transport
            for name, degrees in {"hot": 81.5, "odd": float("nan")}.items():
                transport.sessions[name] = DeviceSession(readings=Readings(temperature_c=degrees))
                transport.runtime.tell(Joined(name, {}))
            return (await ask(field, "/metrics"))[1]

    found = re.findall("^fedflock_device_temperature_celsius(.*)", asyncio.run(check()), re.M)
    assert found == ['{device="hot"} 81.5']


def test_the_status_call_comes_in_pieces_and_only_to_the_operator(tmp_path, monkeypatch):
    monkeypatch.setattr(operator_service, "_PIECE_BYTES", 100)

    async def check():
        async with served(tmp_path, None) as field, dial(field.invite, field.address) as channel:

            async def pieces(secret):
                stub = OperatorServiceStub(channel)
                call = stub.Status(StatusRequest(), metadata=[(TOKEN_KEY, secret)])
                return [piece.json async for piece in call]

            got = await pieces(field.server.keys.operator_secret)
            assert len(got) > 1 and json.loads(b"".join(got))["page"] is None
            with pytest.raises(grpc.aio.AioRpcError, match="operator's credential"):
                await pieces(field.invite.secret)

    asyncio.run(check())
