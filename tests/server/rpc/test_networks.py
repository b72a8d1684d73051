"""Proxies, load balancers, IPv6, and the addresses that a device tries."""

import asyncio
import ctypes
import os
import socket
from functools import partial
from types import SimpleNamespace

import pytest

from fedflock_client.doctor.server import check_server
from fedflock_client.options import DeviceOptions
from fedflock_common.errors import InputError
from fedflock_common.wire import routes
from fedflock_common.wire.join_tokens import format_join_token
from fedflock_server.rpc import listener
from fedflock_server.rpc.listener import ListenOptions
from tests import netns
from tests.processes import free_port
from tests.server.rpc.harness import MEDIUM, until, workflow
from tests.server.rpc.middleboxes import tinyproxy, traefik


@pytest.fixture
def remote(monkeypatch):
    """The server on loopback counts as another machine."""
    monkeypatch.setattr(routes, "is_loopback", lambda _: False)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


async def diagnosis(field, **options):
    invite, state = format_join_token(field.invite), field.folder / "doctor"
    result = await check_server(DeviceOptions(join=invite, state=state, **options))
    return result.findings[0].text


async def test_a_device_trains_through_a_proxy_that_needs_a_login(field, caplog, remote):
    await field.serve(workflow(**MEDIUM))
    with tinyproxy(field.folder, "BasicAuth line-4 open.sesame") as proxy:
        assert "407: it needs the right login" in await diagnosis(field, proxy=proxy)
        wrong = await diagnosis(field, proxy=f"http://line-4:p%40ss@{proxy}")
        assert "refuses the user or the password" in wrong or "407" in wrong
        device = field.device("pi", proxy=f"http://line-4:open%2Esesame@{proxy}")
        assert await device.task == "completed"
    assert f"joined {field.address} through the proxy {proxy} as pi" in caplog.text
    assert "sesame" not in caplog.text
    assert "the proxy cannot be reached: nothing listens" in await diagnosis(field, proxy=proxy)


async def test_a_proxy_that_is_only_for_the_web_is_passed_by(field, caplog, remote, monkeypatch):
    await field.serve(workflow())
    with tinyproxy(field.folder, "ConnectPort 443") as proxy:
        monkeypatch.setenv("http_proxy", f"http://{proxy}")
        assert await field.device("pi").task == "completed"
    assert "403: it forbids this host or port" in caplog.text
    assert f"joined {field.address} as pi" in caplog.text


def enter(namespace):
    assert ctypes.CDLL(None).setns(os.open(f"/run/netns/{namespace}", os.O_RDONLY), 0) == 0


@pytest.mark.slow
def test_a_device_whose_only_way_out_is_a_proxy_trains(terminals):
    netns.require_namespaces()
    terminals.workflow(workflow())
    with netns.network(devices=2) as (outside, gateway, factory):
        outside.run("ip address add 10.78.0.1/32 dev eth0")
        gateway.run("ip route add 10.78.0.1 dev eth0")
        options = ("--listen", "0.0.0.0:7461", "--advertise", "10.78.0.1", "--page", "off")
        server = terminals.server(*options, before=partial(enter, outside.name))
        server.says("invites tell devices to connect to 10.78.0.1:7461")
        assert "listening on 0.0.0.0:7461\n" in server.output

        inside = {"before": partial(enter, factory.name)}
        health = partial(terminals.run, "health", "--join-file", "invite", **inside)
        assert "no route" in health(status=1, env={"FEDFLOCK_PROXY": "off"})
        with tinyproxy(terminals.folder, host=gateway) as proxy:
            env = {"https_proxy": f"http://{proxy}", "no_proxy": "localhost"}
            health(env=env)
            assert (terminals.client("pi", env=env, **inside).wait(), server.wait()) == (0, 0)


@pytest.mark.slow
async def test_a_device_trains_through_a_balancer_that_passes_tcp_through(field, caplog):
    port = free_port()
    await field.serve(workflow(**MEDIUM), advertise=(f"127.0.0.1:{port}",))
    with traefik(field.folder, port, field.address, passthrough=True):
        assert await asyncio.wait_for(field.device("pi").task, 60) == "completed"
    assert f"joined 127.0.0.1:{port} as pi" in caplog.text


@pytest.mark.slow
async def test_a_balancer_that_ends_tls_is_named_as_a_cause(field, caplog):
    port = free_port()
    await field.serve(workflow(), advertise=(f"127.0.0.1:{port}",))
    with traefik(field.folder, port, field.address, passthrough=False):
        field.device("pi")
        await until(lambda: "another server than the invite's" in caplog.text)
    assert "if a proxy or load balancer on the way ends TLS, it must pass TCP" in caplog.text


@pytest.mark.parametrize("listen", ["[::1]:0", "[::]:0", "0.0.0.0:0"])
async def test_a_device_trains_over_ipv6(field, caplog, listen):
    await field.serve(workflow(), listen=listen, advertise=("::1",))
    assert await asyncio.wait_for(field.device("pi").task, 60) == "completed"
    assert f"joined [::1]:{field.server.port} as pi" in caplog.text


@pytest.mark.parametrize(
    "given, address",
    [
        ("2001:db8::7", "[2001:db8::7]:7461"),
        ("2001:db8::1:443", "[2001:db8::1:443]:7461"),
        ("[2001:db8::7]", "[2001:db8::7]:7461"),
        ("[2001:db8::7]:443", "[2001:db8::7]:443"),
        ("fleet.example", "fleet.example:7461"),
        ("192.0.2.7:443", "192.0.2.7:443"),
    ],
)
def test_the_port_of_an_advertised_address_is_optional(given, address):
    assert ListenOptions(advertise=(given,)).addresses(7461) == [address]


@pytest.mark.parametrize("given", ["2001:db8:7", "[2001:db8::7]:", "[::]", "https://fleet:443"])
def test_a_malformed_advertised_address_is_refused(given):
    with pytest.raises(InputError):
        ListenOptions(advertise=(given,))


def test_a_server_with_only_ipv6_puts_that_address_in_its_invites(monkeypatch):
    hosts = ("::1", "fe80::7%eth0", "2001:db8::7")
    entries = [SimpleNamespace(family=socket.AF_INET6, address=host) for host in hosts]
    machine = SimpleNamespace(
        net_if_addrs=lambda: {"eth0": entries},
        net_if_stats=lambda: {"eth0": SimpleNamespace(isup=True)},
    )
    monkeypatch.setattr(listener, "psutil", machine)
    found = ListenOptions(listen="0.0.0.0:1").addresses(1)
    assert found == ["[2001:db8::7]:1", f"{socket.gethostname()}:1"]


@pytest.mark.parametrize("invite", [{}, {"join": None}], ids=["with the invite", "without"])
async def test_the_address_given_once_with_server_is_remembered(field, caplog, invite):
    await field.serve(workflow(devices=2), advertise=(f"127.0.0.1:{free_port()}",))
    first = field.device("pi", server=field.address)
    await until(lambda: field.connected("pi"))
    first.task.cancel()
    await until(lambda: first.task.done() and not field.connected("pi"))
    field.device("pi", **invite)
    await until(lambda: field.connected("pi") or "waiting for the server" in caplog.text)
    assert field.connected("pi")


async def test_a_remembered_address_that_is_dead_does_not_hide_the_invites(field, caplog):
    await field.serve(workflow())
    first = field.device("pi", server=f"127.0.0.1:{free_port()}")
    await until(lambda: "nothing listens there" in caplog.text)
    first.task.cancel()
    await until(first.task.done)
    assert await asyncio.wait_for(field.device("pi").task, 60) == "completed"
