"""`hf-quant inspect`: the report on a model, without loading its weights."""

from argparse import Namespace

from hf_quant.config import HfQuantConfig

from ..named_model import NamedModel
from ..preview import preview
from ..terminal import shorten
from ..weights_check import check_weights


def run(arguments: Namespace) -> None:
    model = NamedModel.of(arguments)
    plan = check_weights(model, download=False)
    settings, words = model.quantization, model.quantization or "not quantized"
    if model.reader:
        settings, words = HfQuantConfig(), f"{model.reader.label}, as hf_quant would hold it"
    print(shorten(f"{type(plan.model).__name__}, {words}"))
    print(f"\n{preview(plan, settings)}")
