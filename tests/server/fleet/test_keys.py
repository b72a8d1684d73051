import pytest

from fedflock_common.errors import InputError
from fedflock_server.fleet.access.keys import open_keys
from tests.damage import contents, each_damage


def test_an_empty_operator_secret_is_refused_and_deleting_it_keeps_the_fleet(tmp_path):
    with open_keys(tmp_path) as keys:
        authority = keys.authority.certificate
    (secret := tmp_path / "operator.secret").write_bytes(b"")
    with pytest.raises(InputError, match="is cut short; delete it"), open_keys(tmp_path):
        pass
    secret.unlink()
    with open_keys(tmp_path) as keys:
        assert (keys.authority.certificate, len(keys.operator_secret)) == (authority, 32)


@each_damage
@pytest.mark.parametrize("name", ["registry.db", "authority.pem", "operator.secret"])
def test_damaged_keys_are_refused_by_name_or_still_admit_the_fleet(tmp_path, name, damage):
    with open_keys(tmp_path) as old:
        old.registry.enrol(old.registry.invite(1, 60), bytes(range(16)), "pi")
    damage(tmp_path / name)
    before = contents(tmp_path)
    try:
        with open_keys(tmp_path) as keys:
            assert keys.registry.check("pi", bytes(range(16)))
            assert keys.authority.certificate == old.authority.certificate
            assert bytes(8) not in keys.operator_secret
    except InputError as error:
        assert name in str(error) and contents(tmp_path) == before
