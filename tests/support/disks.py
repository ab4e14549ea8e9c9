"""A small disk of a test's own, which really fills up."""

import errno
import subprocess
from pathlib import Path

import pytest


class SmallDisk:
    """It is mounted on `folder` for the commands that start with `within`, and for no others."""

    def __init__(self, folder, nbytes):
        mount = f'mount -t tmpfs -o size={nbytes} tmpfs "$0" && echo mounted && exec cat'
        command = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, str(folder)]
        self._holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        if not self._holder.stdout.readline():
            self.close()
            pytest.skip("This system allows no mount namespace.")
        self.folder, pid = folder, self._holder.pid
        self.within = ["nsenter", f"--target={pid}", "--user", "--mount", "--preserve-credentials"]
        self.within.append(f"--wd={Path.cwd()}")
        self._filler = Path(f"/proc/{pid}/root{folder}", "filler")

    def fill(self, leaving=0):
        with self._filler.open("ab", buffering=0) as filler:
            try:
                while True:
                    filler.write(bytes(2**16))
            except OSError as error:
                assert error.errno == errno.ENOSPC
            filler.truncate(filler.tell() - leaving)

    def clear(self):
        self._filler.unlink()

    def close(self):
        self._holder.communicate()
