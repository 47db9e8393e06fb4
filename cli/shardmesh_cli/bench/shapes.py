"""The named workloads, which the project's own benchmark also runs."""

from typing import NamedTuple


class Shape(NamedTuple):
    clients: int
    shared: int  # prompt tokens that all requests have in common
    own: int  # prompt tokens after those
    output: int


SHAPES = {
    "single": Shape(clients=1, shared=0, own=32, output=128),
    "prefill": Shape(clients=1, shared=0, own=1024, output=1),
    "batch": Shape(clients=16, shared=0, own=128, output=64),
    "prefix": Shape(clients=8, shared=512, own=32, output=32),
}
