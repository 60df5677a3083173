import subprocess

import pytest


class Disk:
    def __init__(self, folder):
        self.folder = folder

    def fill(self):
        with pytest.raises(OSError, match="No space left"):
            (self.folder / "filler").write_bytes(bytes(8 << 20))

    def free(self):
        (self.folder / "filler").unlink()


@pytest.fixture
def small_disk(tmp_path):
    folder = tmp_path / "disk"
    folder.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", folder], capture_output=True).returncode:
        pytest.skip("mounting a small disk needs root")
    yield Disk(folder)
    subprocess.run(["umount", "--lazy", folder], check=True)
