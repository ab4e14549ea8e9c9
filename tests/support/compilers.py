"""A C compiler that a test can break while a server uses it."""

_OUTPUT = 'while [ "$1" != -o ]; do shift; done;'
FAULTS = {
    "with a message": "echo out of order >&2; exit 1",
    "in another encoding": r"printf '\351\377' >&2; exit 1",
    "by a signal": "kill -9 $$",
    "with no output": "exit 0",
    "with junk for output": f'{_OUTPUT} echo junk >"$2"',
    "by vanishing": None,
}


class BreakableCompiler:
    def __init__(self, folder):
        self._path = folder / "breakable-cc"
        self.command = str(self._path)
        self.mend()

    def mend(self):
        self._become('exec cc "$@"')

    def fail(self, fault="with a message"):
        if FAULTS[fault] is None:
            self._path.unlink()
        else:
            self._become(FAULTS[fault])

    def delay(self, seconds, *, unless):
        """For every source that lacks the text `unless`. It waits in a child, as a driver does."""
        wait = f'case "$source" in *"{unless}"*) ;; *) sleep {seconds} ;; esac'
        self._become(f'source=$(cat); {wait}; printf %s "$source" | cc "$@"')

    def _become(self, script):
        draft = self._path.with_suffix(".draft")
        draft.write_text(f"#!/bin/sh\n{script}\n")
        draft.chmod(0o755)
        draft.replace(self._path)
