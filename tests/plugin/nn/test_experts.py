"""Which blocks of experts run as one kernel."""

import pytest

from hf_quant.nn import experts
from hf_quant_kernels.gates import GATES
from support.backends import relative_error
from support.tiny import logits, quantized, tiny_model, twin

GATE_OF = {each: name for name, gate in GATES.items() for each in gate.config_names}


@pytest.mark.parametrize("activation", [*GATE_OF, "mish"])
def test_a_gate_that_the_kernels_know_is_fused_and_matches_the_twin(activation, monkeypatch):
    fused, block = [], experts.experts_block

    def watched(x, up, down, ids, routing, gate, backend):
        fused.append(gate)
        return block(x, up, down, ids, routing, gate, backend)

    monkeypatch.setattr(experts, "experts_block", watched)
    # Large weights make the activation's exact curve show in the result.
    model = tiny_model("mixtral", hidden_act=activation, num_hidden_layers=1, initializer_range=0.2)
    model = quantized(model, method="nearest", backend="native", fused=False)
    assert relative_error(logits(model), logits(twin(model))) < 2e-5
    assert fused == ([GATE_OF[activation]] if activation in GATE_OF else [])
