"""A stand-in for tensors of over 2**31 elements: read the address arithmetic in Triton's IR."""

import re


def narrow_products(ir: str) -> list[str]:
    """32-bit products of two run-time sizes that reach an address: these are what overflow."""
    sources: dict[str, list[str]] = {}
    products = {}
    for line in ir.splitlines():
        line = re.sub(r" loc\(.*", "", line).strip()
        if match := re.match(r"(%[\w.]+) = (\S+) (.*)", line):
            name, operation, rest = match.groups()
            sources[name] = re.findall(r"%[\w.]+", rest)
            sizes = {"%outputs", "%columns", "%words", "%groups", "%width"}
            is_size = any(
                re.sub(r"_\d+$", "", each) in sizes or "stride" in each
                for source in sources[name]
                for each in (source, *sources.get(source, ()))
            )
            is_variable = not any(re.match(r"%c(st|-?\d)", each) for each in sources[name])
            if operation == "arith.muli" and "i32" in rest and is_size and is_variable:
                products[name] = line
    reached = {each for line in re.findall(r"tt.addptr (.*?) :", ir) for each in line.split(", ")}
    pending = list(reached)
    while pending:
        new = set(sources.get(pending.pop(), ())) - reached
        reached |= new
        pending += new
    return [line for name, line in products.items() if name in reached]
