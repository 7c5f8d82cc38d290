"""Two stand-ins for the Triton backend on simulated GPUs."""

import torch

from hf_quant_kernels import triton as backend
from hf_quant_kernels.operations import OPERATIONS
from hf_quant_kernels.selfcheck import tensors_in


def _require_place(devices, arguments, place):
    places = {devices.place_of(each) for each in tensors_in(arguments)}
    assert places == {place}, f"a kernel for {place} got tensors on {places}"


def interpret_launches(monkeypatch, devices):
    """The real launchers, whose kernels run in the interpreter. No first use is checked."""
    from hf_quant_kernels.triton import guard, launch

    interpret = launch.Launcher.launch

    def run(launcher, grid, arguments):
        _require_place(devices, arguments, launcher.device)
        devices.launches.append(f"triton {launcher.function.__name__}")
        with torch._C.DisableTorchFunction():
            interpret(launcher, grid, arguments)

    monkeypatch.setattr(launch.Launcher, "launch", run)
    monkeypatch.setattr(backend, "why_unavailable", lambda device, named: None)
    monkeypatch.setattr(guard, "needs_check", lambda device: False)


def use_references(monkeypatch, devices, ops=(*backend.PACKED_OPS, "round_columns")):
    """Each of `ops` is its reference, as one launch. That is quick enough for whole models."""

    def refusal(self, request):
        return None if request.device.type == "cuda" and request.op in ops else "it is left out"

    def kernel(self, request):
        def run(*arguments):
            _require_place(devices, arguments, request.device)
            devices.launches.append(f"triton {request.op}")
            with torch._C.DisableTorchFunction():
                result = OPERATIONS[request.op].reference(*arguments)
            return devices.put(result, request.device)

        return run

    monkeypatch.setattr(backend.TritonImplementation, "refusal", refusal)
    monkeypatch.setattr(backend.TritonImplementation, "kernel", kernel)
    monkeypatch.setattr(backend.TritonImplementation, "bind", lambda *_: None)
