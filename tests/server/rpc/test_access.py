"""TLS, wrong clocks, and who is let in."""

import asyncio
import socket
import ssl
import stat
import time
from datetime import timedelta

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from fedflock_client import dialer
from fedflock_common.wire.channels import SERVER_NAME, TOKEN_KEY, dial
from fedflock_common.wire.join_tokens import OPERATOR_FILE, format_join_token, read_join_token
from fedflock_common.wire.v1 import operator_pb2
from fedflock_common.wire.v1.fleet_pb2 import GetTasksRequest
from fedflock_common.wire.v1.operator_pb2_grpc import OperatorServiceStub
from fedflock_server.fleet.access import authority, registry
from fedflock_server.fleet.access.authority import CertificateAuthority
from fedflock_server.fleet.access.keys import open_keys
from fedflock_server.rpc.authentication import FAILED_ENROLMENTS_A_MINUTE
from tests.server.rpc.harness import ScriptedWorker, outcomes, until, workflow
from tests.server.rpc.manual_device import Puppet, credentials, refusal


def set_server_clock(monkeypatch, days):
    monkeypatch.undo()
    now = authority._now
    monkeypatch.setattr(authority, "_now", lambda: now() + timedelta(days=days))


def ticket_with(field, **changes):
    join_token = operator_pb2.Ticket.FromString(field.invite.SerializeToString())
    for name, value in changes.items():
        setattr(join_token, name, value)
    return join_token


async def operate(field, method, request):
    metadata = ((TOKEN_KEY, read_join_token(field.out / OPERATOR_FILE).secret),)
    async with dial(field.invite, field.address) as channel:
        return await getattr(OperatorServiceStub(channel), method)(request, metadata=metadata)


async def revoke(field, device):
    await operate(field, "Revoke", operator_pb2.RevokeRequest(device=device))


def device_calls(puppet, metadata):
    yield puppet.stub.GetTasks(GetTasksRequest(), metadata=metadata)
    for method in (puppet.stub.Session, puppet.stub.Download, puppet.stub.Upload):
        yield method(metadata=metadata)


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
async def test_tls_works_by_ip_address_and_by_name(field, host):
    await field.serve(workflow(), advertise=(host,))
    assert field.invite.addresses == [f"{host}:{field.server.port}"]
    assert await field.device("pi").task == "completed"


@pytest.mark.parametrize("days", [-1, 1, 500])
async def test_a_board_whose_clock_is_off_joins(field, monkeypatch, days):
    set_server_clock(monkeypatch, days)
    await field.serve(workflow())
    assert await field.device("pi").task == "completed"


async def test_a_clock_that_steps_in_mid_round_changes_nothing(field, monkeypatch):
    await field.serve(workflow(max_rounds=2))
    device = field.device("pi", ScriptedWorker(free_rounds=0))
    await until(lambda: device.worker.received)
    real = time.time
    monkeypatch.setattr(time, "time", lambda: real() + 24 * 3600)
    device.worker.release()

    for round in await field.finish():
        assert outcomes(round) == {"pi": "accepted"} and round["finished_s"] < 3600


@pytest.mark.parametrize("days", [1000, -500], ids=["not yet valid", "expired"])
async def test_a_certificate_out_of_date_gets_a_message_about_the_clock(
    field, caplog, monkeypatch, days
):
    await field.serve(workflow())
    set_server_clock(monkeypatch, days)
    device = field.device("pi")
    await until(lambda: "waiting for the server" in caplog.text)
    assert "not valid by this machine's clock" in caplog.text

    monkeypatch.undo()
    assert await device.task == "completed"


async def test_the_certificate_is_renewed_without_enrolling_again(field, caplog, monkeypatch):
    def certificate():
        context = ssl.create_default_context(cadata=field.invite.authority)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        context.set_alpn_protocols(["h2"])
        plain = socket.create_connection(("127.0.0.1", field.server.port))
        with context.wrap_socket(plain, server_hostname=SERVER_NAME) as connection:
            return ssl.cert_time_to_seconds(connection.getpeercert()["notAfter"])

    await field.serve(workflow(devices=2))
    device = field.device("pi", link="1Gbit")
    await until(lambda: field.connected("pi"))
    old = await asyncio.to_thread(certificate)
    set_server_clock(monkeypatch, 40)
    device.relay.cut()

    await until(lambda: caplog.text.count("pi joined") == 2)
    assert await asyncio.to_thread(certificate) - old == pytest.approx(40 * 24 * 3600, abs=600)
    assert list(field.server.keys.registry.members) == ["pi"]


async def test_a_device_tells_another_server_nothing(field, caplog):
    await field.serve(workflow())
    foreign = CertificateAuthority(field.folder / "foreign.pem").certificate
    field.device("pi", join=format_join_token(ticket_with(field, authority=foreign)))
    await until(lambda: "waiting for the server" in caplog.text)
    assert "another server than the invite's answers there" in caplog.text
    assert not field.server.keys.registry.members


async def test_a_stranger_and_a_device_with_anothers_id_are_refused_on_every_call(field):
    await field.serve(workflow(devices=3))
    await Puppet.joined(field, "victim")
    thief = await Puppet.joined(field, "thief")
    callers = {
        (): "no device '' is enrolled here; join with an invite",
        credentials("nobody", thief.token): "no device 'nobody' is enrolled here",
        credentials("victim", thief.token): "this is not the credential of 'victim'",
        credentials("victim", field.invite.secret): "this is not the credential of 'victim'",
    }
    for metadata, expected in callers.items():
        for call in device_calls(thief, metadata):
            code, reason = await refusal(call)
            assert code == "UNAUTHENTICATED" and expected in reason
    assert field.connected("victim")


async def test_a_device_cannot_answer_anothers_order(field):
    await field.serve(workflow(devices=2))
    victim, thief = await Puppet.joined(field, "victim"), await Puppet.joined(field, "thief")
    order = await victim.next_order()
    model = await victim.download(order)
    assert await thief.upload(order, model) == "NOT_FOUND"
    assert await victim.upload(order, model) == "OK"


async def test_an_operators_call_needs_the_operators_credential(field):
    await field.serve(workflow(devices=2))
    puppet = await Puppet.joined(field, "pi")
    stub = OperatorServiceStub(puppet.channel)
    for metadata in ((), puppet.metadata, ((TOKEN_KEY, field.invite.secret),)):
        for call in (
            stub.Invite(operator_pb2.InviteRequest(uses=1, valid_s=60), metadata=metadata),
            stub.ListDevices(operator_pb2.ListDevicesRequest(), metadata=metadata),
            stub.Revoke(operator_pb2.RevokeRequest(device="pi"), metadata=metadata),
        ):
            code, reason = await refusal(call)
            assert code == "PERMISSION_DENIED" and "state/operator in the run's folder" in reason
    (listed,) = (await operate(field, "ListDevices", operator_pb2.ListDevicesRequest())).devices
    assert (listed.id, listed.connected, listed.revoked) == ("pi", True, False)


async def test_revoking_cuts_a_live_connection_and_cancels_the_invite(field):
    await field.serve(workflow(devices=2, deadline_s=60))
    stolen = field.device("stolen", ScriptedWorker(free_rounds=0))
    field.device("kept")
    await until(lambda: stolen.worker.received and field.connected("kept"))
    await revoke(field, "stolen")

    assert "stolen has been revoked; it needs a new invite" in await stolen.refusal()
    assert "stolen has been revoked" in await field.device("stolen").refusal()
    assert "has been cancelled" in await field.device("disguised").refusal()
    assert field.connected("kept") and not field.connected("stolen")

    field.invite = field.server.invite(1, 60)
    field.device("stolen")
    await until(lambda: field.connected("stolen-2"))


async def test_a_revoked_device_does_not_return_by_an_invite_that_it_already_held(field):
    """A server that restarts writes its --invite-file anew, and devices read it."""
    await field.serve(workflow(devices=2))
    first = field.device("pi")
    await until(lambda: field.connected("pi"))
    first.task.cancel()
    await until(lambda: first.task.done() and not field.connected("pi"))
    field.invite = field.server.invite(10, 60)
    second = field.device("pi")
    await until(lambda: field.connected("pi"))

    await revoke(field, "pi")
    await until(lambda: second.task.done() or field.connected("pi-2"))
    assert list(field.server.keys.registry.members) == ["pi"]


def replace_invite_at_next_dial(field, monkeypatch):
    """The file holds the field's invite until a device has read it, as when a server restarts."""
    file = field.folder / "invite"
    file.write_text(format_join_token(field.invite))

    def dial_after_replacing(*arguments):
        monkeypatch.setattr(dialer, "dial", dial)
        field.server.write_invite(file, 10)
        return dial(*arguments)

    monkeypatch.setattr(dialer, "dial", dial_after_replacing)
    return file


async def test_a_device_joins_by_an_invite_that_replaced_a_used_one_as_it_connected(
    field, monkeypatch
):
    await field.serve(workflow(devices=2))
    field.invite = field.server.invite(1, 60)
    field.device("first")
    await until(lambda: field.connected("first"))
    late = field.device("late", join_file=replace_invite_at_next_dial(field, monkeypatch))
    assert await late.task == "completed"


async def test_a_revoked_device_does_not_return_by_an_invite_written_as_it_connected(
    field, monkeypatch
):
    await field.serve(workflow(devices=2))
    file = replace_invite_at_next_dial(field, monkeypatch)
    first = field.device("pi", join_file=file)
    await until(lambda: field.connected("pi"))
    await revoke(field, "pi")
    await until(lambda: first.task.done() or field.connected("pi-2"))
    restarted = field.device("pi", join_file=file)
    await until(lambda: restarted.task.done() or field.connected("pi-2"))
    assert list(field.server.keys.registry.members) == ["pi"]


async def test_a_revoked_device_that_ignores_the_hang_up_is_refused_on_every_call(field):
    await field.serve(workflow(deadline_s=60))
    puppet = await Puppet.joined(field, "pi")
    await puppet.next_order()
    await revoke(field, "pi")
    for call in device_calls(puppet, puppet.metadata):
        code, reason = await refusal(call)
        assert code == "UNAUTHENTICATED" and "pi has been revoked" in reason


async def test_invites_expire_and_are_used_up(field):
    await field.serve(workflow(devices=5))
    single, brief = field.server.invite(1, 3600), field.server.invite(5, 0.01)
    field.device("first", join=format_join_token(single))
    await until(lambda: field.connected("first"))
    await asyncio.sleep(0.02)

    for invite, expected in (
        (single, "this invite is used up"),
        (brief, "this invite has expired"),
        (ticket_with(field, secret=bytes(16)), "this invite is not known here"),
    ):
        reason = await field.device("late", join=format_join_token(invite)).refusal()
        assert expected in reason and "a new one from `fedflock invite`" in reason
    field.device("late")
    await until(lambda: field.connected("late"))


async def test_an_enrolment_whose_answer_was_lost_uses_up_nothing(field):
    await field.serve(workflow())
    secret = field.server.invite(2, 60).secret
    one, other = await Puppet.dial(field), await Puppet.dial(field)
    names = [await puppet.enrol(secret, "raspberrypi") for puppet in (one, one, other)]
    assert names == ["raspberrypi", "raspberrypi", "raspberrypi-2"]


async def test_failed_enrolments_are_limited_even_when_they_come_at_once(field):
    await field.serve(workflow())
    puppets = [await Puppet.dial(field) for _ in range(8)]
    guesses = (refusal(puppet.enrol(bytes(16), "guess")) for puppet in puppets * 10)
    codes = [code for code, _ in await asyncio.gather(*guesses)]
    assert codes.count("UNAUTHENTICATED") == FAILED_ENROLMENTS_A_MINUTE
    assert set(codes) == {"UNAUTHENTICATED", "RESOURCE_EXHAUSTED"}


async def test_devices_that_enrol_at_once_get_their_own_names_and_only_the_invites_uses(field):
    await field.serve(workflow())
    puppets, secret = (
        [await Puppet.dial(field) for _ in range(12)],
        field.server.invite(9, 60).secret,
    )
    attempts = (puppet.enrol(secret, "raspberrypi") for puppet in puppets for _ in range(2))
    answers = await asyncio.gather(*attempts, return_exceptions=True)
    names = [each for each in answers if isinstance(each, str)]
    assert sorted(names) == sorted(2 * ["raspberrypi", *(f"raspberrypi-{n}" for n in range(2, 10))])
    assert all("used up" in each.details() for each in answers if each not in names)
    await field.close()
    with open_keys(field.out / "state" / "keys") as keys:
        assert [each.number for each in keys.registry.members.values()] == [*range(9)]


async def test_a_full_fleet_admits_no_more(field, monkeypatch):
    monkeypatch.setattr(registry, "MAX_DEVICES", 1)
    await field.serve(workflow(devices=2))
    await Puppet.joined(field, "first")
    assert "at its limit of 1 devices; revoke some" in await field.device("second").refusal()


async def test_a_copied_credential_displaces_the_first_holder_with_a_reason(field):
    await field.serve(workflow(devices=2))
    first = field.device("pi")
    await until(lambda: field.connected("pi"))
    (copy := field.folder / "state-clone").mkdir()
    for path in (field.folder / "state-pi").glob("*.json"):
        (copy / path.name).write_bytes(path.read_bytes())
    field.device("clone")
    assert "give each its own --state" in await first.refusal()


async def test_plaintext_needs_the_flag_on_both_ends(field, caplog):
    await field.serve(workflow(), plaintext=True)
    assert "add --insecure" in await field.device("careful").refusal()
    field.device("tls", join=format_join_token(ticket_with(field, plaintext=False)))
    await until(lambda: "waiting for the server" in caplog.text)
    assert "does not speak TLS" in caplog.text
    assert await field.device("willing", insecure=True).task == "completed"


async def test_a_server_with_tls_answers_no_plaintext(field):
    await field.serve(workflow())
    async with dial(ticket_with(field, plaintext=True), field.address) as channel:
        code, _ = await refusal(Puppet(channel).enrol(field.invite.secret, "pi"))
    assert code == grpc.StatusCode.UNAVAILABLE.name


async def test_the_standard_health_service_answers_without_a_credential(field):
    await field.serve(workflow())
    stub = health_pb2_grpc.HealthStub((await Puppet.dial(field)).channel)
    answer = await stub.Check(health_pb2.HealthCheckRequest())
    assert answer.status == health_pb2.HealthCheckResponse.SERVING


@pytest.mark.slow
def test_secrets_go_by_file_or_environment_are_private_and_stay_out_of_logs(terminals):
    folder = terminals.folder
    terminals.workflow(workflow(devices=2))
    server = terminals.server()
    server.says("listening on")
    invite, operator = ((folder / name).read_text() for name in ("invite", "out/state/operator"))
    by_file = terminals.client("pi")
    server.says("pi joined")
    assert "connected" in terminals.run("devices", env={"FEDFLOCK_OPERATOR": operator})
    damaged = terminals.start("client", "--join", invite.strip()[:-5])
    assert damaged.wait() == 2
    by_environment = terminals.start("client", "--state", "env", env={"FEDFLOCK_JOIN": invite})
    assert [each.wait() for each in (server, by_file, by_environment)] == [0, 0, 0]

    keys = [
        path for path in (folder / "out/state/keys").iterdir() if not path.name.startswith("lock")
    ]
    credentials = list(folder.glob("*/credential-*.json"))
    assert (len(keys), len(credentials)) == (6, 2)  # with the two registries' empty journals
    for path in (folder / "invite", folder / "out" / OPERATOR_FILE, *keys, *credentials):
        assert stat.S_IMODE(path.stat().st_mode) == 0o600, path
    assert not any(invite[40:80] in command.output for command in terminals.commands)
    secret = read_join_token(folder / "invite").secret
    assert secret not in (folder / "out/state/keys/registry.db").read_bytes()
