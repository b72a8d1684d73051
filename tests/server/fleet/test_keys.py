import pytest

from fedflock_common.errors import InputError
from fedflock_server.fleet.access.keys import open_keys


def test_an_empty_operator_secret_is_refused_and_deleting_it_keeps_the_fleet(tmp_path):
    with open_keys(tmp_path) as keys:
        authority = keys.authority.certificate
    (secret := tmp_path / "operator.secret").write_bytes(b"")
    with pytest.raises(InputError, match="is cut short; delete it"), open_keys(tmp_path):
        pass
    secret.unlink()
    with open_keys(tmp_path) as keys:
        assert (keys.authority.certificate, len(keys.operator_secret)) == (authority, 32)
