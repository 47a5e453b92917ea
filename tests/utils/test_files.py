"""Atomic writes and file locks."""

import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
from jobs import start_script

from subcat_torch.utils.files import hold_lock, write_atomically

KILLED_WRITER_SCRIPT = """
import os, sys
from pathlib import Path
from subcat_torch.utils.files import write_atomically
with write_atomically(Path(sys.argv[1])) as temp_path:
    temp_path.write_text("partial")
    os.kill(os.getpid(), 9)
"""


def test_atomic_write_removes_only_stale_temp_files(tmp_path):
    (target := tmp_path / "model").write_text("old")
    stale_path, user_path = tmp_path / f".{'a' * 32}.partial", tmp_path / ".user.partial"
    with write_atomically(tmp_path / "other") as active_path:
        active_path.write_text("other")
        assert start_script(KILLED_WRITER_SCRIPT, target).wait() != 0
        assert target.read_text() == "old"
        for path in (stale_path, user_path):
            path.touch()
            os.utime(path, (0, 0))
        with write_atomically(target) as temp_path:
            temp_path.write_text("new")
    assert {path.name for path in tmp_path.iterdir()} == {"model", "other", user_path.name}


def test_atomic_write_of_private_file_is_private(tmp_path):
    (path := tmp_path / "file").touch()
    path.chmod(0o640)
    with write_atomically(path) as temp_path:
        temp_path.write_text("new")
        assert stat.S_IMODE(temp_path.stat().st_mode) == 0o600
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


@pytest.mark.skipif(not hasattr(os, "geteuid") or os.geteuid() != 0, reason="requires root")
def test_atomic_write_preserves_owner_and_group(tmp_path):
    (path := tmp_path / "file").touch()
    os.chown(path, 1234, 5678)
    with write_atomically(path) as temp_path:
        temp_path.write_text("new")
    assert (path.stat().st_uid, path.stat().st_gid) == (1234, 5678)


def test_lock_is_exclusive_although_its_file_is_deleted(tmp_path):
    (counter_path := tmp_path / "counter").write_text("0")

    def increment_counter(_):
        with hold_lock(tmp_path / "lock"):
            counter_path.write_text(str(int(counter_path.read_text()) + 1))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(increment_counter, range(100)))
    assert counter_path.read_text() == "100"
    assert list(tmp_path.iterdir()) == [counter_path]


def test_lock_reports_timeout(tmp_path):
    with hold_lock(tmp_path / "lock") as is_first_acquired:
        with hold_lock(tmp_path / "lock", timeout=0) as is_second_acquired:
            assert is_first_acquired and not is_second_acquired
        assert (tmp_path / "lock").exists()
