"""What to tell a user whose install lacks the native library, or part of it."""

import sys

# Without these options pip keeps what is installed, or reuses the wheel that it built before.
REINSTALL = "repeat hf-quant's `pip install` with `--force-reinstall --no-deps --no-cache-dir`"


def not_built() -> str:
    """The backend's reason to refuse. The chooser and `doctor` put it into their own sentences."""
    if sys.platform == "win32":
        return "its library was not built, as MSVC cannot compile it; install hf-quant in WSL"
    return f"its library was not built; {_rebuild_with(gcc=9)}"


def no_openmp() -> str:
    return (
        "hf_quant's native kernels were built without OpenMP, so they run on one thread. "
        f"To use more, {_rebuild_with(gcc=9)}."
    )


def missing_build(isa: str) -> str:
    return (
        f"This processor can run the faster {isa!r} kernels, but they are not installed, most "
        f"likely because the compiler was too old. To get them, {_rebuild_with(gcc=11)}."
    )


def _rebuild_with(gcc: int) -> str:
    """Name the compiler whose OpenMP runtime PyTorch ships, so that nothing else is needed."""
    if sys.platform == "darwin":
        steps = "install or update Apple's Clang (`xcode-select --install`), set CXX=clang++"
    else:
        steps = f"install g++ {gcc} or later, set CXX to it"
    return f"{steps}, and {REINSTALL}"
