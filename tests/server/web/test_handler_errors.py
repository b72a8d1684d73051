"""An exception in one of the page's handlers must reach the operator."""

import asyncio
import logging

import pytest
from aiohttp.test_utils import TestClient, TestServer

from fedflock_server.web.site import WebApp


class BrokenMonitor:
    refresh_s = 1.0

    def __init__(self, error):
        self.error = error

    async def read(self, form, keep=True):
        raise self.error


def status_of(route, error):
    async def get():
        async with TestClient(TestServer(WebApp(BrokenMonitor(error), None).app)) as client:
            return (await client.get(route)).status

    return asyncio.run(get())


@pytest.fixture
def errors(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("fedflock"), "propagate", True)
    return lambda: [r.getMessage() for r in caplog.records if r.levelno == logging.ERROR]


@pytest.mark.parametrize("route", ["/", "/view", "/metrics"])
@pytest.mark.parametrize("error", [KeyError("lost"), asyncio.TimeoutError("slow")], ids=repr)
def test_a_failing_handler_logs_its_route_and_cause_once_as_an_error(errors, route, error):
    assert status_of(route, error) == 500
    assert errors() == [f"serving {route} failed: {error!r}"]


def test_an_unknown_route_is_not_logged_as_an_error(errors):
    assert status_of("/nothing", KeyError()) == 404
    assert errors() == []
