"""A stand-in for tensors of over 2**31 elements: read the address arithmetic in Triton's IR."""

import re

SIZES = ("%outputs", "%columns", "%words", "%groups", "%width")
STRIDES = ("%expert_stride", "%column_stride", "%output_stride")
CONSTANT = re.compile(r"%c(st|-?\d)")


def narrow_products(ir: str) -> list[str]:
    """32-bit products of a size and a variable that reach an address: these are what overflow."""
    sizes = {*SIZES, *STRIDES}
    sources: dict[str, list[str]] = {}
    products = {}
    for line in ir.splitlines():
        line = re.sub(r" loc\(.*", "", line).strip()
        if match := re.match(r"(%[\w.]+) = (\S+) (.*)", line):
            name, operation, rest = match.groups()
            variables = [each for each in re.findall(r"%[\w.]+", rest) if not CONSTANT.match(each)]
            sources[name] = variables
            if sizes.isdisjoint(variables):
                continue
            if len(variables) == 1:  # a cast, a broadcast or a multiple of a size
                sizes.add(name)
            elif operation == "arith.muli" and "i32" in rest:
                products[name] = line
    reached = {each for line in re.findall(r"tt.addptr (.*?) :", ir) for each in line.split(", ")}
    pending = list(reached)
    while pending:
        new = set(sources.get(pending.pop(), ())) - reached
        reached |= new
        pending += new
    return [line for name, line in products.items() if name in reached]
