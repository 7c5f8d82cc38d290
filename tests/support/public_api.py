"""Describes what is public as plain data, and compares two such descriptions."""

import argparse
import dataclasses
import importlib
import inspect

import torch

PACKAGES = (
    "hf_quant",
    "hf_quant.ops",
    "hf_quant_kernels",
    "hf_quant_integrations.accelerate",
    "hf_quant_integrations.deepspeed",
    "hf_quant_integrations.peft",
)
REQUIRED = "required"


def public_objects():
    return {
        f"{package}.{name}": getattr(module, name)
        for package in PACKAGES
        for module in [importlib.import_module(package)]
        for name in module.__all__
    }


def describe_names():
    """Maps each public name and class member to its parameters, or to None if it has none."""
    from hf_quant.reporting import Entry, Report

    objects = public_objects() | {"report()": Report, "report().entries[]": Entry}
    described = {}
    for name, value in objects.items():
        described[name] = parameters(value)
        if inspect.isclass(value):
            for member in _members(value):
                described[f"{name}.{member}"] = parameters(getattr(value, member, None))
    for name in importlib.import_module("hf_quant.ops").__all__:
        arguments = getattr(torch.ops.hf_quant, name).default._schema.arguments
        described[f"torch.ops.hf_quant.{name}"] = [
            [
                each.name,
                "KEYWORD_ONLY" if each.kwarg_only else "POSITIONAL_OR_KEYWORD",
                repr(each.default_value) if each.has_default_value() else REQUIRED,
            ]
            for each in arguments
        ]
    return described


def _members(cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("hf_quant")]
    names = {name for base in ours for name in vars(base)}
    if dataclasses.is_dataclass(cls):
        names.update(field.name for field in dataclasses.fields(cls))
    return sorted(name for name in names if not name.startswith("_"))


def parameters(value):
    if not callable(value) or (inspect.isclass(value) and issubclass(value, Exception)):
        return None
    return [
        [each.name, each.kind.name, REQUIRED if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(value).parameters.values()
    ]


def broken_calls(old, new):
    """Lists the reasons why a call that fits the parameters `old` may not fit `new`."""
    if old is None:
        return []
    if new is None:
        return ["it can no longer be called"]
    found = {name: (place, kind, default) for place, (name, kind, default) in enumerate(new)}
    faults = []
    for place, (name, kind, default) in enumerate(old):
        if kind.startswith("VAR_"):
            if all(kind != other for _, other, _ in new):
                faults.append(f"*{name} is gone")
        elif name not in found:
            faults.append(f"{name} is gone")
        elif kind != "KEYWORD_ONLY" and found[name][:2] != (place, kind):
            faults.append(f"{name} has moved")
        elif default not in (REQUIRED, found[name][2]):
            faults.append(f"{name} has another default")
    known = {name for name, _, _ in old}
    return faults + [
        f"{name} is new and required"
        for name, kind, default in new
        if name not in known and default == REQUIRED and not kind.startswith("VAR_")
    ]


def describe_commands(add_commands):
    """Maps "command --flag" and "command #position" to what that argument accepts."""
    parser = argparse.ArgumentParser()
    add_commands(parser)
    (commands,) = (each for each in parser._actions if isinstance(each, argparse._SubParsersAction))
    described = {}
    for command, own in commands.choices.items():
        positionals = [action for action in own._actions if not action.option_strings]
        for action in own._actions:
            for label in action.option_strings or [f"#{positionals.index(action)}"]:
                described[f"{command} {label}"] = {
                    "takes_value": action.nargs != 0,
                    "required": action.required,
                    "choices": action.choices and list(action.choices),
                }
    return described
