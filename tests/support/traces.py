"""Counting a function's traces."""

import io


class Traces(io.BytesIO):
    """A function's own stores are made on each call, but a library's only when it is traced."""

    def note(self):
        self.write(b".")

    def __len__(self):
        return self.tell()
