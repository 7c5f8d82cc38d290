"""A load raises if Transformers stops making a call that the load's checks are attached to."""

import pytest
import torch
from transformers import PreTrainedModel

from hf_quant.host import HostError, loading
from hf_quant.quantizer import HfQuantQuantizer
from support.tiny import load, saved, tiny_model

ADJUST = "_adjust_missing_and_unexpected_keys"


@pytest.fixture(params=["quantizing", "prequantized"])
def start(request, mixtral, checkpoint):
    return lambda: load(mixtral, "int4") if request.param == "quantizing" else load(checkpoint)


def test_a_renamed_method(start, monkeypatch):
    monkeypatch.delattr(PreTrainedModel, ADJUST)
    with pytest.raises(HostError, match=f"transformers 5.*has no .*{ADJUST}"):
        start()


def test_a_method_that_is_no_longer_called(start, monkeypatch):
    finalize = PreTrainedModel._finalize_model_loading

    def without_the_hook(model, *arguments):
        del vars(model)[ADJUST]
        return finalize(model, *arguments)

    monkeypatch.setattr(PreTrainedModel, "_finalize_model_loading", staticmethod(without_the_hook))
    with pytest.raises(HostError, match=f"did not call {ADJUST}"):
        start()


def test_a_state_dict_that_is_no_longer_asked_for(start, monkeypatch):
    monkeypatch.setattr(PreTrainedModel, "register_state_dict_pre_hook", lambda *_: None)
    with pytest.raises(HostError, match="did not call state_dict before reading"):
        start()


def test_conversions_that_are_no_longer_shown(start, monkeypatch):
    monkeypatch.setattr(HfQuantQuantizer, "update_weight_conversions", lambda _, given, *__: given)
    monkeypatch.setattr("transformers.modeling_utils.log_state_dict_report", lambda **_: None)
    with pytest.raises(HostError, match="did not call update_weight_conversions"):
        start()


def reraise(error):
    raise error


@pytest.mark.parametrize(
    "failure", [loading._Failure, lambda error: {}, reraise], ids=["raised", "unread", "swallowed"]
)
def test_an_error_in_the_operation_reaches_the_caller(failure, tmp_path, monkeypatch):
    model = tiny_model()
    model.model.layers[0].mlp.up_proj.weight.data[0, 0] = torch.nan
    monkeypatch.setattr(loading, "_Failure", failure)
    with pytest.raises(ValueError, match=r"layers\.0\.mlp\.up_proj\.weight.*NaN"):
        load(saved(model, tmp_path), "int4")
