import pytest

from tests.fedflock.trained.runs import train_all


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    return train_all(tmp_path_factory.mktemp("trained"))
