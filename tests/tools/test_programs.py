"""lm_eval and TRL."""

import json

import pytest
import torch

from support.processes import run, run_python
from support.tiny import load, logits

TASK = {
    "task": "mini",
    "dataset_path": "json",
    "test_split": "test",
    "output_type": "loglikelihood",
    "doc_to_text": "{{context}}",
    "doc_to_target": "{{word}}",
    "metric_list": [{"metric": "perplexity"}],
}


def test_lm_eval_scores_the_packed_model(checkpoint, tmp_path):
    rows, task = tmp_path / "rows.jsonl", tmp_path / "task.yaml"
    rows.write_text(json.dumps({"context": "w5 w9", "word": " w7"}))
    task.write_text(json.dumps({**TASK, "dataset_kwargs": {"data_files": {"test": str(rows)}}}))
    model = ["--model", "hf", "--model_args", f"pretrained={checkpoint}", "--device", "cpu"]
    options = ["--tasks", task, "--output_path", tmp_path]
    run("-m", "lm_eval", *model, *options, HF_HUB_OFFLINE="1", HF_DATASETS_CACHE=str(tmp_path))
    results = json.loads(next(tmp_path.rglob("results*.json")).read_text())["results"]
    chances = logits(load(checkpoint), torch.tensor([[5, 9]]))[0, -1].softmax(-1)
    assert results["mini"]["perplexity,none"] == pytest.approx(1 / chances[7].item(), rel=1e-4)


def test_trl_fine_tunes_it_by_name(checkpoint, tmp_path):
    code = """
        import sys
        from datasets import Dataset
        from peft import LoraConfig
        from trl import SFTConfig, SFTTrainer

        settings = SFTConfig(
            sys.argv[2], max_steps=12, learning_rate=1e-2, logging_steps=1, use_cpu=True, bf16=False
        )
        trainer = SFTTrainer(
            sys.argv[1],
            settings,
            train_dataset=Dataset.from_dict({"text": ["w5 w9 w7 w3 w8 w2"] * 8}),
            peft_config=LoraConfig(target_modules="all-linear"),
        )
        trainer.train()
        first, *_, last = (each["loss"] for each in trainer.state.log_history if "loss" in each)
        assert last < 0.9 * first, (first, last)
        assert any(hasattr(module, "qweight") for module in trainer.model.modules())
        trainer.save_model()
    """
    run_python(code, checkpoint, tmp_path, HF_HUB_OFFLINE="1")
    adapted = load(checkpoint)
    adapted.load_adapter(str(tmp_path))
    assert not torch.allclose(logits(adapted), logits(load(checkpoint)), atol=1e-2)
