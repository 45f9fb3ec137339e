"""Counts bytes in the text of a compiled XLA program."""

import math
import re
from collections import Counter

COMPUTATION = re.compile(r"^(ENTRY )?%([\w.-]+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
INSTRUCTION = re.compile(
    r"^ *(?:ROOT )?%([\w.-]+) = (.*?) ([a-z][\w-]*)\((.*?)\)(.*)$", re.MULTILINE
)
# These launch no kernel of their own.
FREE_OPCODES = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}
CONTROL_OPCODES = {"while", "conditional", "call"}


def count_shape_bytes(shapes: str) -> int:
    """Returns the size of all the arrays in a text such as `(bf16[2,3]{1,0}, pred[])`."""
    return sum(
        int(bits or 8) // 8 * math.prod(map(int, filter(None, dimensions.split(","))))
        for bits, dimensions in re.findall(r"[a-z](\d*)\[([\d,]*)\]", shapes)
    )


def count_kernel_bytes(program: str) -> Counter[str]:
    """Returns the bytes of the operands and results of `library` calls, and of `other` kernels.

    A loop's body counts as often as it runs, and all the branches of a conditional count.
    """
    matches = COMPUTATION.findall(program)
    bodies = {name: body for _, name, body in matches}

    def count_computation_bytes(name: str) -> Counter[str]:
        instructions = INSTRUCTION.findall(bodies[name])
        sizes = {result: count_shape_bytes(shapes) for result, shapes, *_ in instructions}
        totals: Counter[str] = Counter()
        for result, _, opcode, operands, attributes in instructions:
            if opcode in CONTROL_OPCODES:
                trip_count = re.search(r'known_trip_count":\{"n":"(\d+)"', attributes)
                for callee in bodies.keys() & re.findall(r"%([\w.-]+)", attributes):
                    for kind, byte_count in count_computation_bytes(callee).items():
                        totals[kind] += byte_count * int(trip_count[1] if trip_count else 1)
            elif opcode not in FREE_OPCODES:
                is_library = opcode == "custom-call" or "__cudnn" in attributes
                names = [result, *re.findall(r"%([\w.-]+)", operands)]
                totals["library" if is_library else "other"] += sum(sizes[n] for n in names)
        return totals

    return count_computation_bytes(next(name for is_entry, name, _ in matches if is_entry))
