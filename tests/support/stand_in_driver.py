"""Triton's real compiler and launcher, on CPU tensors and a driver that runs no kernel.

The driver must be there when a process starts. So a parent makes `environment_with_driver`, and
its child calls `activate`.
"""

import ctypes
import os
import re
import subprocess
from pathlib import Path

import triton

SOURCE = Path(__file__).with_suffix(".c")
NVIDIA = Path(triton.__file__).parent / "backends" / "nvidia"
STREAM = 0x5150


def environment_with_driver(folder):
    """Build the driver in `folder`, and return the environment of a process that is to use it."""
    callers = "".join((NVIDIA / name).read_text() for name in ("driver.c", "driver.py"))
    others = set(re.findall(r"\bcu[A-Z]\w+", callers)) - set(re.findall(r"\w+", SOURCE.read_text()))
    (folder / "others.c").write_text("".join(f"int {name}() {{ return 0; }}\n" for name in others))
    library = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", folder / "libcuda.so.1"]
    subprocess.run(["cc", f"-I{NVIDIA}/include", *library, SOURCE, folder / "others.c"], check=True)
    return os.environ | {
        "TRITON_INTERPRET": "0",
        "TRITON_LIBCUDA_PATH": str(folder),
        "LD_LIBRARY_PATH": f"{folder}:{os.environ.get('LD_LIBRARY_PATH', '')}",
    }


def activate(observer=None):
    """Make `backend="triton"` compile for sm_90 and launch. `observer` is a ctypes callback."""
    from triton.backends.nvidia.driver import CudaDriver

    import hf_quant_kernels.triton as backend

    driver = CudaDriver()
    driver.get_device_capability = lambda device: (9, 0)
    driver.get_current_device = lambda: 0
    driver.get_current_stream = lambda device: STREAM
    triton.runtime.driver.set_active(driver)
    backend.why_unavailable = lambda device, named: None
    if observer is not None:
        _variable(ctypes.c_void_p, "observer").value = ctypes.cast(observer, ctypes.c_void_p).value


def launches():
    """How many launches the driver has received."""
    return _variable(ctypes.c_size_t, "launches").value


def _variable(kind, name):
    return kind.in_dll(ctypes.CDLL("libcuda.so.1"), name)
