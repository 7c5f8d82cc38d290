"""CPU tensors that claim to be on an accelerator, so that placement can be tested without one.

As on a real device, mixing places raises. Launches and waits are listed. The bodies of custom ops
and backward passes run outside the simulation.
"""

import contextlib
import threading
import weakref
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from hf_quant_kernels import choose

CPU = torch.device("cpu")
MEMORY = 8 << 30
# These take tensors from several places. The result is where the first one is.
MAY_MIX = {"copy_", "__getitem__", "__setitem__", "__set__", "_has_compatible_shallow_copy_type"}
WAITING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def _tensors(*values):
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, tuple | list):
            found += _tensors(*value)
    return found


def _has_memory(tensor):
    return type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.is_meta


class _Operators(TorchDispatchMode):
    """Lists what one call on the device asks of it."""

    def __init__(self, devices):
        super().__init__()
        self.devices = devices

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        name, waits = operator.__name__, bool(WAITING_TAGS & set(operator.tags))
        if name == "index.Tensor":  # only a mask makes the result's shape depend on values
            waits = any(each.dtype == torch.bool for each in _tensors(arguments[1]))
        if waits:
            self.devices.waits.append(name)
        if not (operator.is_view or "empty" in name or name.startswith("_unsafe_view")):
            self.devices.launches.append(name)
        return operator(*arguments, **(keywords or {}))


class SimulatedDevices(TorchFunctionMode):
    """Devices of one `kind`. A tensor's place is that of its storage."""

    def __init__(self, kind, lists_operators):
        super().__init__()
        self.kind, self.launches, self.waits = kind, [], []
        self._lists_operators = lists_operators  # which makes each call several times slower
        self._places = weakref.WeakKeyDictionary()

    def place_of(self, tensor):
        with torch._C.DisableTorchFunction():
            if not _has_memory(tensor):
                return tensor.device
            return self._places.get(tensor.untyped_storage(), CPU)

    def put(self, result, place, given=()):
        """Let each tensor of `result` be at `place`, unless it shares a `given` one's memory."""
        with torch._C.DisableTorchFunction():
            known = [each.untyped_storage() for each in given if _has_memory(each)]
            for tensor in filter(_has_memory, _tensors(result)):
                if place.type == "mps" and tensor.dtype == torch.float64:
                    raise TypeError("MPS has no float64.")
                if tensor.untyped_storage() not in known:
                    self._places[tensor.untyped_storage()] = place
        return result

    def _named(self, device):
        device = torch.device(self.kind, device) if type(device) is int else torch.device(device)
        return torch.device(self.kind, device.index or 0) if device.type == self.kind else device

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        name, keywords = getattr(function, "__name__", ""), dict(keywords or {})
        if name == "device" and arguments and type(arguments[0]) is int:
            return self._named(arguments[0])
        if name == "__get__":
            return self._attribute(function, arguments[0])
        if name in ("to", "cpu", "cuda") and _has_memory(arguments[0]):
            return self._move(name, *arguments, **keywords)
        given = _tensors(arguments, *keywords.values())
        place = self._common_place(name, given)
        if keywords.get("device") is not None and name != "_parse_to":
            place = self._named(keywords["device"])
            keywords["device"] = CPU if place.type == self.kind else place
            if name == "tensor" and place.type == self.kind:
                self.waits.append("copy")
        if place.type != self.kind:
            return function(*arguments, **keywords)
        if name == "tolist":
            self.waits.append(name)
            return function(*arguments)
        with _Operators(self) if self._lists_operators else contextlib.nullcontext():
            result = function(*arguments, **keywords)
        return self.put(result, place, given)

    def _attribute(self, getter, tensor):
        name, place = getattr(getter.__self__, "__name__", ""), self.place_of(tensor)
        if name in ("is_cpu", "is_cuda", "is_mps"):
            return name == f"is_{place.type}"
        return place if name == "device" else getter(tensor)

    def _common_place(self, name, tensors):
        places = [self.place_of(each) for each in tensors]
        if name in MAY_MIX or name.endswith("_as"):
            return places[0]
        # A CPU tensor without axes passes for a number.
        distinct = {p for p, each in zip(places, tensors, strict=True) if p != CPU or each.dim()}
        if len(distinct) > 1 and any(each.type == self.kind for each in distinct):
            raise RuntimeError(f"{name} got tensors on {sorted(map(str, distinct))}.")
        return distinct.pop() if distinct else CPU

    def _move(self, name, tensor, *arguments, copy=False, **keywords):
        source = self.place_of(tensor)
        if name != "to":
            arguments = (CPU,) if name == "cpu" else arguments or (0,)
        if arguments and isinstance(arguments[0], Tensor):
            arguments = self.place_of(arguments[0]), arguments[0].dtype
        elif arguments and type(arguments[0]) is int:
            arguments = self._named(arguments[0]), *arguments[1:]
        if keywords.get("device") is not None:
            keywords["device"] = self._named(keywords["device"])
        device, dtype, is_queued, memory_format = torch._C._nn._parse_to(*arguments, **keywords)
        target = source if device is None else self._named(device)
        moved = tensor.to(
            CPU if target.type == self.kind else target,
            dtype,
            copy=copy or target != source,
            memory_format=memory_format or torch.preserve_format,
        )
        if moved is not tensor and self.kind in (source.type, target.type):
            self.launches.append("copy")
            if CPU in (source, target) and not is_queued:
                self.waits.append("copy")
        return self.put(moved, target, [tensor])


@contextlib.contextmanager
def simulated_devices(monkeypatch, kind="cuda", count=2, lists_operators=True):
    """Inside, and in the threads that start there, the machine has `count` devices of `kind`."""
    devices, start = SimulatedDevices(kind, lists_operators), threading.Thread.start

    def start_in_simulation(thread):
        run = thread.run

        def simulated_run():
            with devices:
                run()

        thread.run = simulated_run
        start(thread)

    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", start_in_simulation)
        patch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device(kind))
        for name, answer in _cuda_answers(count).items() if kind == "cuda" else ():
            patch.setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
        for name in ("_reported_faults", "_reported_device_types"):
            patch.setattr(choose, name, set())
        choose.forget_choices()
        try:
            with devices:
                yield devices
        finally:
            choose.forget_choices()


def _cuda_answers(count):
    """What the functions of `torch.cuda` return."""
    card = SimpleNamespace(major=9, minor=0, multi_processor_count=132, total_memory=MEMORY)
    return {
        "is_available": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_count": count,
        "current_device": 0,
        "device": contextlib.nullcontext(),
        "get_device_properties": card,
        "get_device_capability": (card.major, card.minor),
        "mem_get_info": (MEMORY, MEMORY),
        "memory_reserved": 0,
        "memory_allocated": 0,
        "get_rng_state": None,
        **dict.fromkeys(["_lazy_init", "set_rng_state", "set_device", "synchronize"]),
    }
