"""In some versions of torch, gloo greets on stdout from every rank, for every group."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator

from rankwise import torch_internals


@contextlib.contextmanager
def without_gloos_greeting() -> Iterator[None]:
    """Hold back stdout for a moment, and then pass on all the rest of it."""
    if not torch_internals.GLOO_GREETS or sys.__stdout__ is None:
        yield
        return
    with tempfile.TemporaryFile() as held, open(os.dup(1), "wb") as stdout:
        os.dup2(held.fileno(), 1)
        try:
            yield
        finally:
            os.dup2(stdout.fileno(), 1)
            held.seek(0)
            stdout.write(torch_internals.GLOO_GREETING.sub(b"", held.read()))
