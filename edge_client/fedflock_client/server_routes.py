"""Lists the routes by which a device tries to reach its server."""

from fedflock_client.identity import Credential
from fedflock_client.options import DeviceOptions
from fedflock_common.wire.addresses import connect_address
from fedflock_common.wire.join_tokens import JoinToken
from fedflock_common.wire.routes import Route, list_routes


def routes_to_server(
    options: DeviceOptions, join_token: JoinToken, credential: Credential | None
) -> list[Route]:
    """Use --server alone if it is given, or else the last --server and then the invite's."""
    if options.server:
        return list_routes([connect_address(options.server)], options.proxy)
    remembered = [credential.server] if credential and credential.server else []
    return list_routes([*remembered, *join_token.addresses], options.proxy)
