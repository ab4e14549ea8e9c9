"""What the clients saw. It is a file of JSON lines, so that it outlasts those that are killed."""

import json
import os
from typing import NamedTuple


class Step(NamedTuple):
    role: str
    outcome: str
    """It is "right", "wrong", or the name of an error's class."""
    start: float
    end: float
    detail: str = ""


class Promise(NamedTuple):
    """The server has said that `name` is stored. An op adds `number`, and an array holds it."""

    kind: str
    name: str
    number: int


class Ledger:
    def __init__(self, path):
        self.path = path

    def add(self, entry):
        """One write to a file opened for appending, so lines of several writers stay whole."""
        file = os.open(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        try:
            os.write(file, f"{json.dumps([type(entry).__name__, *entry])}\n".encode())
        finally:
            os.close(file)

    def read(self, kind):
        lines = self.path.read_text().splitlines() if self.path.exists() else []
        return [kind(*rest) for name, *rest in map(json.loads, lines) if name == kind.__name__]
