from ..implementation import Implementation, Kernel, Request


class NativeImplementation(Implementation):
    name = "native"
    rank = 200

    def refusal(self, request: Request) -> str | None:
        return f"it has no {request.op} kernel"

    def kernel(self, request: Request) -> Kernel:
        raise KeyError(request.op)
