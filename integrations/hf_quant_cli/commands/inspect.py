"""`hf-quant inspect`: the report on a model, without loading its weights."""

from argparse import Namespace

from ..named_model import NamedModel
from ..preview import preview
from ..terminal import shorten
from ..weights_check import check_weights


def run(arguments: Namespace) -> None:
    model = NamedModel.of(arguments)
    plan = check_weights(model, download=False)
    print(shorten(f"{type(plan.model).__name__}, {model.quantization or 'not quantized'}"))
    print(f"\n{preview(plan, model.quantization)}")
