"""The private folders that hold a run's sockets."""

import os
import tempfile
from pathlib import Path

import privacy
import pytest

from repertory.runtime import cleanup


@pytest.mark.parametrize("name", ["x" * 100, "a?b", "50%25", "é" * 20])
def test_a_temporary_folder_that_cannot_hold_a_socket_is_passed_over(name, monkeypatch):
    with privacy.public_folder() as public:
        (public / name).mkdir()
        monkeypatch.setattr(tempfile, "tempdir", str(public / name))
        with cleanup.private_folder() as folder:
            assert Path(folder).parent == Path("/tmp") and Path(folder).stat().st_mode & 0o777 == 0o700
    assert not os.path.exists(folder)
