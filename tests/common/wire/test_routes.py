import base64
import os

import pytest

from fedflock_common.errors import InputError
from fedflock_common.wire.routes import Proxy, list_routes, parse_proxy

WEB = {"https_proxy": "http://web:3128"}


@pytest.mark.parametrize(
    "address, flag, variables, proxies",
    [
        ("fleet:1", None, {}, [None]),
        ("fleet:1", None, WEB, ["web:3128", None]),
        ("fleet:1", None, {"HTTP_PROXY": "web:8080"}, ["web:8080", None]),
        ("fleet:1", None, WEB | {"grpc_proxy": "http://[fd00::1]/"}, ["[fd00::1]:80", None]),
        ("fleet:1", None, {"all_proxy": "socks5://web:1080"}, [None]),
        ("fleet:1", None, WEB | {"FEDFLOCK_PROXY": "own:1"}, ["own:1"]),
        ("fleet:1", "own:1", WEB | {"no_proxy": "*"}, ["own:1"]),
        ("fleet:1", "off", WEB, [None]),
        ("fleet.example:1", None, WEB | {"NO_PROXY": "other, .example"}, [None]),
        ("notfleet:1", None, WEB | {"no_proxy": "fleet"}, ["web:3128", None]),
        ("10.1.2.3:1", None, WEB | {"no_proxy": "localhost,10.0.0.0/8"}, [None]),
        ("[fd00::7]:1", None, WEB | {"no_proxy": "10.0.0.0/8,fd00::/8"}, [None]),
        ("127.0.0.2:1", None, WEB, [None]),
        ("[::1]:1", None, WEB, [None]),
        ("localhost:1", "own:1", {}, [None]),
    ],
)
def test_which_proxies_are_tried(address, flag, variables, proxies, monkeypatch):
    monkeypatch.setattr(os, "environ", variables)
    assert [each.proxy and each.proxy.address for each in list_routes([address], flag)] == proxies


def test_a_login_is_decoded_and_never_shown():
    proxy = parse_proxy("http://plant%5Cpi:p%40ss%3A@web:3128", "--proxy")
    login = base64.b64encode(rb"plant\pi:p@ss:").decode()
    assert proxy == Proxy("web:3128", f"Basic {login}")
    assert login not in repr(proxy)


@pytest.mark.parametrize(
    "url", ["socks5://pi:secret@web:1", "https://web", "http://pi:secret#1@web:1", "web:secret"]
)
def test_an_unusable_proxy_is_refused_without_quoting_it(url):
    with pytest.raises(InputError, match="--proxy must be http://") as refusal:
        list_routes([], url)
    assert "secret" not in str(refusal.value)
