import pytest

from tests.compatibility.releases import RELEASES, MissingCommit


@pytest.fixture(scope="session", params=RELEASES, ids=lambda release: release.name)
def release(request):
    return request.param


@pytest.fixture(scope="session")
def source(release, tmp_path_factory):
    try:
        return release.check_out(tmp_path_factory.mktemp("release"))
    except MissingCommit as error:
        pytest.skip(str(error))


@pytest.fixture
def stored(release, terminals):
    """The folder of `terminals`, with a copy of all that the release stored."""
    release.unpack_stored(terminals.folder)
    return terminals.folder
