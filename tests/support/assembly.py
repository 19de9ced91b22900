"""Runs the few PTX instructions that the kernels write inline, as NVIDIA's manual defines them."""

import numpy as np
import torch


def _permute(first, second, selectors):
    pool = first.astype(np.uint64) | second.astype(np.uint64) << 32
    result = np.zeros_like(first)
    for place in range(4):
        nibble = selectors >> 4 * place & 15
        byte = (pool >> 8 * (nibble & 7) & 255).astype(np.uint32)
        # The nibble's top bit asks for the byte's sign instead.
        result |= np.where(nibble & 8, (byte >> 7) * 255, byte) << 8 * place
    return result


def _logic(a, b, c, table):
    result = np.zeros_like(a)
    for row in range(8):
        term = (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        result |= term * (table >> row & 1)
    return result


def _in_bf16(operation):
    def on_words(*words):
        pairs = [
            torch.from_numpy(np.array(word).view(np.int16)).view(torch.bfloat16).double() for word in words
        ]
        return operation(*pairs).bfloat16().view(torch.int16).numpy().view(np.uint32)

    return on_words


_INSTRUCTIONS = {
    "mov.b32": lambda a: a,
    "and.b32": np.bitwise_and,
    "shl.b32": np.left_shift,
    "shr.b32": np.right_shift,
    "lop3.b32": _logic,
    "prmt.b32": _permute,
    "mul.rn.bf16x2": _in_bf16(torch.mul),
    "fma.rn.bf16x2": _in_bf16(lambda a, b, c: a * b + c),
}


def run_assembly(text, inputs):
    """$0, given uint32 arrays for $1 and on."""
    registers = {f"${number}": np.ascontiguousarray(data) for number, data in enumerate(inputs, 1)}
    for line in text.strip("{ ;}").split(";"):
        name, target, *sources = line.replace(",", " ").split()
        if name != ".reg":
            values = [
                registers[s] if s in registers else np.full_like(registers["$1"], int(s, 0)) for s in sources
            ]
            registers[target] = _INSTRUCTIONS[name](*values)
    return registers["$0"]
