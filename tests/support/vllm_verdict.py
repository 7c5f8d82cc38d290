"""Whether vLLM loads an export with our numbers, and whether `export` said that it would."""

import tempfile
import warnings
from pathlib import Path

import torch

import hf_quant
from support import vllm_loader
from support.vllm_weights import float_weights


def verdict(model):
    """`export`'s warnings about vLLM, and what goes wrong in vLLM, which is None if nothing does.

    vLLM also loads the float export, so that its own code says where each weight belongs.
    """
    with tempfile.TemporaryDirectory() as name, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        packed, plain = Path(name, "packed"), Path(name, "plain")
        hf_quant.export(model, packed)
        hf_quant.export(model, plain, to="float")
        lines = [line for each in caught for line in str(each.message).splitlines()]
        return [line for line in lines if line.startswith("- vLLM")], _fault(packed, plain)


def assert_served(model):
    warned, fault = verdict(model)
    assert not warned and fault is None, (warned, fault)


def assert_warned_and_not_served(model):
    warned, fault = verdict(model)
    assert warned and fault, (warned, fault)


def _fault(packed, plain):
    expected = float_weights(vllm_loader.load(plain))
    try:
        served = vllm_loader.load(packed)
    except ImportError:  # That is a gap in this environment, and no verdict on the files.
        raise
    except Exception as error:
        return repr(error)[:300]
    assert any("weight_scale" in name for name, _ in served.named_parameters())
    found = float_weights(served)
    for name, weight in expected.items():
        # vLLM has parameters that no checkpoint fills, but none of them is a matrix.
        if weight.dim() < 2 and weight.isnan().all():
            continue
        if name not in found or not torch.equal(found[name].to(weight.dtype), weight):
            return f"{name} differs"
    return None
