import secrets
import time
from concurrent.futures import ThreadPoolExecutor

from repertory.runtime import files


def test_callers_that_start_together_get_one_secret_that_only_its_owner_can_read(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "new"))

    def slowly():
        time.sleep(0.05)
        return secrets.token_bytes(16)

    with ThreadPoolExecutor(4) as pool:
        found = set(pool.map(lambda _: files.get_or_create_secret("key", slowly).read_bytes(), range(4)))
    file = tmp_path / "new/repertory/key"
    assert found == {file.read_bytes()} and len(file.read_bytes()) == 16
    assert (file.stat().st_mode & 0o777, file.parent.stat().st_mode & 0o777) == (0o600, 0o700)
