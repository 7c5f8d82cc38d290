import json

from hf_quant.checkpoint.companions import copy_companions
from hf_quant.checkpoint.model_ref import ModelRef


def test_companions_are_copied_and_weights_are_not(tmp_path):
    wanted = [
        *("tokenizer.json", "merges.txt", "spiece.model", "preprocessor_config.json", "LICENSE"),
        *("chat_template.jinja", "additional_chat_templates/tools.jinja", "modeling_x.py"),
        *("modules.json", "1_Pooling/config.json", "2_Dense/model.safetensors"),
    ]
    unwanted = [
        *("config.json", "model.safetensors", "model.safetensors.index.json", "pytorch_model.bin"),
        *("quantize_config.json", "onnx/config.json", "checkpoint-5/vocab.txt", "._vocab.json"),
    ]
    source, out = tmp_path / "source", tmp_path / "out"
    for name in [*wanted, *unwanted]:
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).write_text(name)
    modules = [{"path": path} for path in ("", "1_Pooling", "2_Dense", "3_Normalize")]
    (source / "modules.json").write_text(json.dumps(modules), encoding="utf-8-sig")
    out.mkdir()
    copy_companions(ModelRef(source), out)
    files = {path.relative_to(out).as_posix() for path in out.rglob("*") if path.is_file()}
    assert files == set(wanted)
