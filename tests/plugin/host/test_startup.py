"""The start-up file lets Transformers find hf_quant, and disturbs nothing else."""

import importlib.util
import shutil
import sys
from pathlib import Path

import pytest
import torch

from hf_quant_startup.imports import when_imported
from support.processes import run, run_python
from support.tiny import TOKENS, load, logits, saved

ROOT = Path(__file__).parents[3]


def test_only_a_checkpoint_that_names_hf_quant_imports_it(llama, tmp_path):
    model = load(llama, "int4")
    code = f"""
        import sys, torch
        from concurrent.futures import ThreadPoolExecutor
        from transformers import AutoModelForCausalLM
        from transformers.quantizers import AutoHfQuantizer

        AutoModelForCausalLM.from_pretrained(sys.argv[1])
        assert AutoHfQuantizer.supports_quant_method({{"quant_method": "gptq"}})
        assert not AutoHfQuantizer.supports_quant_method({{"quant_method": "unknown"}})
        assert "hf_quant" not in sys.modules
        with ThreadPoolExecutor() as workers, torch.no_grad():
            model = workers.submit(AutoModelForCausalLM.from_pretrained, sys.argv[2]).result()
            torch.save(model(torch.tensor({TOKENS.tolist()})).logits, sys.argv[2] + "/logits.pt")
    """
    run_python(code, llama, saved(model, tmp_path))
    assert torch.equal(torch.load(tmp_path / "logits.pt"), logits(model))


def start(folder, **environment):
    """Run the start-up file in a bare interpreter. Returns the new modules and finders."""
    shutil.copy(ROOT / "hf_quant.pth", folder)
    code = (
        "import site, sys; modules, finders = set(sys.modules), len(sys.meta_path); "
        "site.addsitedir(sys.argv[1]); "
        "print(*sorted(set(sys.modules) - modules), len(sys.meta_path) - finders)"
    )
    printed = run("-I", "-S", "-c", code, folder, **environment).split()
    # Python itself imports these to read any start-up file.
    return [word for word in printed if not word.startswith(("encodings", "locale", "_locale"))]


@pytest.mark.parametrize(
    ("setting", "effect"),
    [("", ["hf_quant_startup", "hf_quant_startup.imports", "1"]), ("0", ["0"])],
)
def test_the_file_imports_only_its_own_package_unless_it_is_off(tmp_path, setting, effect):
    shutil.copytree(ROOT / "hf_quant_startup", tmp_path / "hf_quant_startup")
    assert start(tmp_path, HF_QUANT_AUTOLOAD=setting) == effect


@pytest.mark.parametrize("source", [None, "raise RuntimeError", "this is no Python"])
def test_a_missing_or_broken_package_goes_unnoticed(tmp_path, source):
    if source:
        (tmp_path / "hf_quant_startup.py").write_text(source)
    assert start(tmp_path) == ["0"]


def test_a_transformers_without_the_tables_is_left_alone(tmp_path):
    (tmp_path / "transformers/quantizers").mkdir(parents=True)
    (tmp_path / "transformers/quantizers/auto.py").write_text("AUTO_QUANTIZER_MAPPING = None")
    code = (
        "import sys; sys.path += sys.argv[1:]; "
        "import hf_quant_startup; hf_quant_startup.watch_transformers(); "
        "from transformers.quantizers import auto; print(auto.AUTO_QUANTIZER_MAPPING)"
    )
    assert run("-I", "-S", "-c", code, tmp_path, ROOT) == "None\n"


def test_each_callback_waits_for_the_end_of_an_import_and_runs_once(tmp_path, monkeypatch):
    (tmp_path / "late_library.py").write_text("value = 7\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    seen = []
    for _ in range(2):
        when_imported("late_library", lambda: seen.append(sys.modules["late_library"].value))
    assert importlib.util.find_spec("late_library") and not seen
    for _ in range(2):
        module = importlib.import_module("late_library")
        del sys.modules["late_library"]
        assert seen == [7, 7]
        assert type(module.__loader__) is importlib.machinery.SourceFileLoader
