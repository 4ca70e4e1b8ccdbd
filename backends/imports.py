"""Ways to shorten a framework's import, which every worker process repeats."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Modules are never garbage, so neither the block nor later collections scan their objects."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()


@contextmanager
def hide_modules(*names: str) -> Iterator[None]:
    """In the block, importing one of `names` raises ImportError, unless it is imported already."""
    hidden_names = [name for name in names if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden_names))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in hidden_names:
            del sys.modules[name]
