"""`hf-quant doctor`: each backend runs a small product on each device, beside the reference."""

import platform
from argparse import Namespace
from importlib import metadata

import torch

from hf_quant_kernels import BackendError, Format, Layout, Request, selfcheck
from hf_quant_kernels.choose import backend_names, choose
from hf_quant_kernels.native import advice, bindings

PACKAGES = ("hf-quant", "torch", "transformers", "accelerate", "triton")
LAYOUT = Layout(Format.of("int4"), rows=64, columns=256)


def run(arguments: Namespace) -> None:
    print(f"Python {platform.python_version()} on {platform.system()} {platform.machine()}")
    print(", ".join(f"{name} {_version(name)}" for name in PACKAGES))
    for device, description in _devices().items():
        print(f"\n{device} ({description})")
        request = Request("linear", device, torch.bfloat16, 1, LAYOUT)
        best, passed_over = choose(request)
        for name in backend_names()[1:]:
            problem = passed_over.get(name) or _problem(request, name)
            use = ", and is used" if name == best.name else ""
            print(f"  {name:8}{f'no: {problem}' if problem else f'works{use}'}")
    library = bindings.load()
    if not isinstance(library, str):
        if not library.has_openmp:
            print(f"\n{advice.no_openmp()}")
        if isa := bindings.missing_faster_build():
            print(f"\n{advice.missing_build(isa)}")


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "is not installed"


def _devices() -> dict[torch.device, str]:
    library = bindings.load()
    kernels = ""
    if not isinstance(library, str):
        threads = "" if library.has_openmp else " on 1 thread"
        kernels = f", native kernels for {library.isa}{threads}"
    devices = {torch.device("cpu"): f"threads: {torch.get_num_threads()}{kernels}"}
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        name_of = getattr(torch.get_device_module(accelerator), "get_device_name", None)
        for index in range(torch.accelerator.device_count()):
            device = torch.device(accelerator.type, index)
            devices[device] = name_of(index) if name_of else "accelerator"
    return devices


def _problem(request: Request, backend: str) -> str | None:
    try:
        implementation = choose(request, backend).implementation
    except BackendError as error:
        return str(error)
    arguments = selfcheck.sample_arguments(request.op, LAYOUT, request.dtype, request.rows)
    return selfcheck.disagreement(request, implementation.kernel(request), arguments)
