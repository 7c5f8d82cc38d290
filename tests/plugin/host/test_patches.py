"""The list of patches is complete, and each set is applied whole, once and late."""

import re
import sys
import types
from pathlib import Path

import pytest
import transformers

from hf_quant.host.patches import OBJECT_CHANGES, PATCH_SETS, HostError, PatchSet
from support.processes import run_python
from support.tiny import load

PAGE = Path(__file__).parents[3] / "docs" / "patches.md"


def test_the_manual_has_the_same_list():
    tables = {}
    for section in PAGE.read_text(encoding="utf-8").split("\n## ")[1:]:
        if rows := re.findall(r"^\| `(.+?)` \| (.+) \|$", section, re.MULTILINE):
            tables[section.partition("\n")[0]] = dict(rows)
    listed = {each.when: each.reasons for each in PATCH_SETS}
    assert tables == {**listed, "On single objects": OBJECT_CHANGES}


def test_a_quantized_model_gains_only_listed_attributes(llama):
    added = vars(load(llama, "int4")).keys() - vars(load(llama)).keys()
    assert "hf_quantizer" in added
    assert {f"model.{name}" for name in added} <= OBJECT_CHANGES.keys()
    assert not hasattr(transformers.PreTrainedModel, "hqq_quantized")


def test_only_listed_functions_change_and_none_early(llama):
    """In a new process, find the wrappers by looking through the libraries themselves."""
    code = """
        import sys
        import hf_quant
        from hf_quant.host.patches import ATTENTION_PATCHES, MODEL_PATCHES, PEFT_PATCHES
        from support.tiny import load, logits

        def is_ours(value):
            function = value.fget if type(value) is property else value
            function = function.__func__ if type(function) is staticmethod else function
            if type(function) is not type(is_ours):
                return False
            return function.__globals__.get("__name__", "").startswith("hf_quant")

        def patched():
            found = set()
            for name, module in list(sys.modules.items()):
                if name.partition(".")[0] in ("transformers", "accelerate", "peft"):
                    for key, value in list(vars(module).items()):
                        if is_ours(value):
                            found.add(key)
                        elif issubclass(type(value), type) and value.__module__ == name:
                            members = vars(value).items()
                            found |= {f"{key}.{each}" for each, one in members if is_ours(one)}
            return found

        def names(patches):
            return {target.partition(":")[2] for target in patches.reasons}

        load(sys.argv[1])
        assert patched() == {"get_hf_quantizer"}, patched()
        logits(load(sys.argv[1], hf_quant.HfQuantConfig(fused=False)))
        expected = {"get_hf_quantizer"} | names(MODEL_PATCHES)
        assert patched() == expected, patched()
        logits(load(sys.argv[1], "int4"))
        expected |= names(ATTENTION_PATCHES) | {"LlamaModel.forward"}
        assert patched() == expected, patched()
        assert "peft" not in sys.modules
        import peft.tuners.lora
        assert patched() == expected | names(PEFT_PATCHES), patched()
    """
    pytest.importorskip("peft")
    run_python(code, llama)


@pytest.fixture
def library(monkeypatch):
    module = types.ModuleType("library")
    module.__version__, module.first, module.second = "9.9", lambda: 1, lambda: 2
    module.Fixed = int  # No attribute of this class can be set.
    monkeypatch.setitem(sys.modules, "library", module)
    return module


def adding_ten(*names):
    patches = PatchSet("In a test", {f"library:{name}": "" for name in names})
    for name in names:
        patches.wraps(name)(lambda original: original() + 10)
    return patches


def test_a_set_is_applied_once_and_reaches_imported_copies(library, monkeypatch):
    user = types.ModuleType("user")
    user.first, user.second = library.first, lambda: "its own"
    monkeypatch.setitem(sys.modules, "user", user)
    patches = adding_ten("first", "second")
    patches.apply()
    patches.apply()
    assert (library.first(), library.second()) == (11, 12)
    assert (user.first(), user.second()) == (11, "its own")


def test_a_missing_target_is_named_and_nothing_is_patched(library):
    patches = adding_ten("first", "third")
    with pytest.raises(HostError, match=r"library 9\.9: it has no library\.third"):
        patches.apply()
    assert library.first() == 1
    library.third = lambda: 3
    patches.apply()
    assert (library.first(), library.third()) == (11, 13)


def test_a_failure_half_way_is_undone(library):
    patches = adding_ten("first", "Fixed.bit_length")
    with pytest.raises(TypeError):
        patches.apply()
    assert library.first() == 1 and not patches.is_applied


def test_an_unlisted_target_cannot_be_patched():
    with pytest.raises(ValueError):
        adding_ten("first").wraps("second")(print)
