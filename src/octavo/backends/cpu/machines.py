"""Lets several models run on one set of compute threads."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from octavo.backends.cpu import _native

Machines = dict[tuple[str, int], _native.Machine]

_shared: ContextVar[Machines] = ContextVar("machines")


@contextmanager
def sharing(machines: Machines) -> Iterator[None]:
    """Models that load inside this take their threads from `machines`, and must never compute at the same time."""
    token = _shared.set(machines)
    try:
        yield
    finally:
        _shared.reset(token)


def machine_for(isa: str, threads: int) -> _native.Machine:
    machines = _shared.get({})
    if (isa, threads) not in machines:
        machines[isa, threads] = _native.Machine(isa, threads)
    return machines[isa, threads]
