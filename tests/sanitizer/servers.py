"""Servers whose kernels are built with AddressSanitizer."""

import os
import subprocess

from support.plugins import with_plugins

OPTIONS = (
    "halt_on_error=0:suppress_equal_pcs=0:allocator_may_return_null=1:"
    "detect_leaks=0:malloc_context_size=0"
)


class Sanitizer:
    """A bad access does not stop such a server, but leaves a report in `folder`."""

    def __init__(self, folder):
        compiler = os.environ.get("CC") or "cc"
        runtime = subprocess.check_output(f"{compiler} -print-file-name=libasan.so", shell=True)
        environment = {
            "CC": f"{compiler} -fsanitize=address -fsanitize-recover=address",
            "LD_PRELOAD": runtime.decode().strip(),
            "ASAN_OPTIONS": f"{OPTIONS}:log_path={folder}/report",
            "PYTHONPATH": os.environ.get("PYTHONPATH"),
        }
        self.environment = with_plugins(folder, environment, redzones="sanitizer.redzones:library")
        self._folder, self._read = folder, {}

    def new_reports(self):
        found = ""
        for path in self._folder.glob("report.*"):
            text = path.read_text()
            found, self._read[path] = found + text[self._read.get(path, 0) :], len(text)
        return found
