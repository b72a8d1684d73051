"""Turns an exception in a model's code, or a lack of memory, into a message for the user."""

from collections.abc import Iterator
from contextlib import contextmanager

from fedflock_common.errors import FedflockError, InputError

_OUT_OF_MEMORY = ("out of memory", "allocate memory", "not enough memory", "bad_alloc")
"""On a CPU, torch raises a plain RuntimeError, whose words depend on the system."""


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, RuntimeError):
        return any(words in str(error).lower() for words in _OUT_OF_MEMORY)
    return isinstance(error, MemoryError)


@contextmanager
def explaining_memory(activity: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise InputError(f"memory ran out while {activity}; {remedy}") from error


@contextmanager
def explaining_failures(activity: str) -> Iterator[None]:
    """For running a model on real samples. `activity` is such as "training on batches of 32"."""
    try:
        with explaining_memory(activity, "lower training.batch_size, or use a smaller model"):
            yield
    except FedflockError:
        raise
    except Exception as error:
        text = f"the model raised {type(error).__name__} while {activity}: {error}"
        if "index out of range in self" in text:
            text += ". An input is negative, or too large for the model's embedding"
        raise InputError(text) from error
