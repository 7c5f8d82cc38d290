"""Which build of the library is loaded, and what is checked or reported when it is."""

import ctypes
import platform
import sys
import warnings
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import pytest
import torch

from hf_quant_kernels import Format, Layout, choose, native
from hf_quant_kernels.native import advice, bindings, builds, interface
from hf_quant_kernels.ops.product import linear
from hf_quant_kernels.selfcheck import sample_arguments

BUILDS = bindings.runnable_builds()


def test_every_build_that_the_processor_can_run_is_installed():
    listed = builds.builds_for_this_machine().items()
    assert set(BUILDS) == {isa for isa, build in listed if bindings.processor_has(build.needs)}


def test_the_library_can_detect_every_feature_that_a_build_names():
    has = bindings.open_library(BUILDS["baseline"]).hfq_processor_has
    for build in builds.builds_for_this_machine().values():
        assert {has(name.encode()) for name in build.needs + build.preferred_with} <= {0, 1}
    assert has(b"sse9") == -1


@pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="reads x86's cpuinfo"
)
def test_the_detected_features_are_those_that_linux_reports():
    words = Path("/proc/cpuinfo").read_text().replace("_", "").split()
    for feature in builds.BUILDS["x86_64"]["amx"].needs:
        assert bindings.processor_has((feature,)) == (feature.replace("-", "") in words), feature
    assert bindings.processor_has(("amd",)) == ("AuthenticAMD" in words)


@pytest.mark.parametrize(("vendor", "default"), [("amd", "avx512_bf16"), ("intel", "avx512")])
def test_a_build_that_is_not_preferred_can_still_be_asked_for(vendor, default, monkeypatch):
    x86 = builds.BUILDS["x86_64"]
    features = {vendor, *x86["avx512_bf16"].needs}
    monkeypatch.setattr(bindings, "builds_for_this_machine", lambda: x86)
    monkeypatch.setattr(bindings, "processor_has", features.issuperset)
    monkeypatch.setattr(bindings, "_path", lambda isa: BUILDS["baseline"])
    monkeypatch.delenv("HF_QUANT_ISA", raising=False)
    assert bindings.load.__wrapped__().isa == default
    monkeypatch.setenv("HF_QUANT_ISA", "avx512_bf16")
    assert bindings.load.__wrapped__().isa == "avx512_bf16"


@pytest.mark.parametrize(
    ("best", "vendor", "installed", "expected"),
    [
        ("amx", "intel", ["avx512", "baseline"], "amx"),
        ("avx512_bf16", "amd", ["avx512", "baseline"], "avx512_bf16"),
        ("avx512_bf16", "intel", ["avx512", "baseline"], None),
        ("avx2", "intel", ["avx2", "baseline"], None),
        ("amx", "intel", ["amx", "baseline"], None),
    ],
)
def test_a_missing_build_counts_only_if_it_would_be_used(
    best, vendor, installed, expected, monkeypatch
):
    x86 = builds.BUILDS["x86_64"]
    monkeypatch.setattr(bindings, "builds_for_this_machine", lambda: x86)
    monkeypatch.setattr(bindings, "processor_has", {vendor, *x86[best].needs}.issuperset)
    monkeypatch.setattr(bindings, "_path", dict.fromkeys(installed, BUILDS["baseline"]).get)
    assert bindings.missing_faster_build() == expected


@pytest.mark.parametrize(
    ("system", "remedy"), [("linux", "g++ 9"), ("darwin", "xcode-select"), ("win32", "WSL")]
)
def test_an_earlier_installs_library_is_ignored_and_the_advice_fits_the_platform(
    system, remedy, tmp_path, monkeypatch
):
    (tmp_path / f"_baseline{EXTENSION_SUFFIXES[0]}").symlink_to(BUILDS["baseline"])
    monkeypatch.setattr(bindings, "__file__", str(tmp_path / "bindings.py"))
    monkeypatch.setattr(sys, "platform", system)
    reason = bindings.load.__wrapped__()
    assert reason.startswith("its library was not built") and remedy in reason
    assert bindings.missing_faster_build() is None


def test_the_environment_forces_a_build(monkeypatch):
    for isa in BUILDS:
        monkeypatch.setenv("HF_QUANT_ISA", f" {isa.upper()}")
        assert bindings.load.__wrapped__().isa == isa
    monkeypatch.setenv("HF_QUANT_ISA", "sse9")
    with pytest.raises(
        ValueError, match=r"HF_QUANT_ISA is 'sse9', but this machine runs: .*baseline"
    ):
        bindings.load.__wrapped__()


def test_a_struct_that_differs_from_its_mirror_refuses_the_library(monkeypatch):
    class CProduct(ctypes.Structure):
        _fields_ = (*interface.CProduct._fields_, ("forgotten_in_c", ctypes.c_int64))

    monkeypatch.setattr(bindings, "STRUCTS", (CProduct,))
    size = ctypes.sizeof(interface.CProduct)
    assert f"struct Product has {size} bytes" in bindings.load.__wrapped__()


def test_a_packer_gives_the_bytes_of_its_struct():
    expected = interface.CProduct(interface.CWeight(*range(1, 6)), *range(6, 15))
    assert interface.packer(interface.CProduct)(*range(1, 15)) == bytes(expected)
    with pytest.raises(TypeError, match="CGroupedMatmul has padding"):
        interface.packer(interface.CGroupedMatmul)


@pytest.mark.skipif(platform.system() != "Linux", reason="other systems' compilers may lack it")
@pytest.mark.parametrize("isa", BUILDS)
def test_the_installed_builds_have_openmp(isa):
    assert bindings.Library(isa, bindings.open_library(BUILDS[isa])).has_openmp


@pytest.mark.parametrize(("count", "expected"), [(1, []), (2, [advice.no_openmp()])])
def test_a_library_without_openmp_warns_once_if_threads_are_wanted(
    count, expected, threads, monkeypatch
):
    monkeypatch.setattr(bindings.Library, "has_openmp", False)
    native._warn_of_one_thread.cache_clear()
    choose.forget_choices()
    threads(count)
    x, weight, _ = sample_arguments("linear", Layout(Format.of("int4"), 8, 64), torch.float32, 9)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for rows in (1, 9):
            linear(x[:rows], weight, None, "native")
    assert [str(each.message) for each in caught] == expected
