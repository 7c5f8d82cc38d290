"""The `torch` backend: each operation's reference, which runs on any device."""

from .implementation import Implementation, Kernel, Request
from .operations import OPERATIONS


class TorchImplementation(Implementation):
    name = "torch"
    rank = 100
    operations = OPERATIONS.keys()

    def refusal(self, request: Request) -> str | None:
        return None

    def kernel(self, request: Request) -> Kernel:
        return OPERATIONS[request.op].reference
