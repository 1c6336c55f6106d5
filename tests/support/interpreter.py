"""Patch Triton's interpreter, so that the kernels' logic can be tested without a GPU.

In Triton 3.6 it gets BF16 and E4M3 arithmetic wrong, rounds `fma` twice, and has no inline PTX,
block-scaled dot or descriptor reduction. Here inline PTX is emulated instruction by instruction.
"""

import re
import sys
from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import cuda
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle
from triton.tools import ragged_tma

TORCH_TYPES = {
    tl.float32: torch.float32,
    tl.float16: torch.float16,
    tl.bfloat16: torch.bfloat16,
    tl.float8e4nv: torch.float8_e4m3fn,
}
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


def to_float(data, dtype):
    raw = torch.from_numpy(np.array(data).reshape(-1).view(np.uint8))
    return raw.view(TORCH_TYPES[dtype]).float().numpy().reshape(np.shape(data))


def from_float(values, dtype):
    tensor = torch.from_numpy(np.array(values, np.float32).reshape(-1))
    if dtype == tl.float8e4nv:
        tensor = tensor.clamp(-448, 448)
    raw = tensor.to(TORCH_TYPES[dtype]).view(torch.uint8).numpy()
    return raw.view(interpreter._get_np_dtype(dtype)).reshape(np.shape(values))


def floats(handle):
    return to_float(handle.data, handle.dtype.scalar)


def accumulate_in_order(left, right, total):
    """Sum 16 products at a time, K ascending, so results do not depend on the tile's shape."""
    for k in range(0, left.shape[1], 16):
        part = left[:, k : k + 16].astype(np.float64) @ right[k : k + 16].astype(np.float64)
        total = (total + part).astype(np.float32)
    return TensorHandle(total, tl.float32)


def dot(self, left, right, total, *_):
    return accumulate_in_order(floats(left), floats(right), total.data)


def dot_scaled(self, left, left_scales, _, right, right_scales, *rest):
    def unpack(pairs, scales):
        codes = np.stack((pairs & 15, pairs >> 4), -1).reshape(len(pairs), -1)
        return E2M1[codes] * floats(scales).repeat(16, 1)

    right = unpack(right.data.T, right_scales).T
    return accumulate_in_order(unpack(left.data, left_scales), right, rest[-1].data)


def fused_multiply_add(self, x, y, z):
    return TensorHandle(
        (x.data.astype(np.float64) * y.data + z.data).astype(np.float32), tl.float32
    )


def descriptor_add(self, _, descriptor, value, indices):
    pointers, mask = descriptor.materialize_pointers(indices)
    before = self.create_masked_load(pointers, mask, None, None, None, False)
    self.create_masked_store(pointers, self.create_fadd(before, value), mask, None, None)


def store_ragged(descriptor, first, count, coordinates, data):
    indices = ragged_tma.to_ragged_indices(first, count, coordinates[0])
    descriptor.store([*indices, coordinates[1]], data[None, None, :, :])


def permute_bytes(a, b, selector):
    pool = np.uint64(b) << np.uint64(32) | a.astype(np.uint64)
    picks = [(pool >> np.uint64(8 * (selector >> 4 * i & 7))) & np.uint64(255) for i in range(4)]
    # A selector's top bit replicates the byte's sign bit across the byte.
    picks = [
        (p >> np.uint64(7)) * np.uint64(255) if selector >> 4 * i & 8 else p
        for i, p in enumerate(picks)
    ]
    return sum(pick << np.uint64(8 * i) for i, pick in enumerate(picks))


def nearest_e2m1(bits):
    value = bits.view(np.float32)
    distance = np.abs(np.minimum(np.abs(value), 6)[:, None].astype(np.float64) - E2M1[:8])
    even_first = np.array([0, 2, 4, 6, 1, 3, 5, 7])
    return even_first[distance[:, even_first].argmin(1)] | np.signbit(value) * 8


PTX = {
    "and.b32": np.bitwise_and,
    "or.b32": np.bitwise_or,
    "shl.b32": np.left_shift,
    "shr.b32": np.right_shift,
    "mad.lo.u32": lambda a, b, c: a * b + c,
    "prmt.b32": permute_bytes,
    "mov.b32": lambda a: a,
    "cvt.u32.u8": lambda a: a,
    "cvt.rn.satfinite.e2m1x2.f32": lambda high, low: nearest_e2m1(high) << 4 | nearest_e2m1(low),
}


def inline_asm(self, asm, constraints, arguments, types, _, pack):
    outputs = constraints.count("=")
    registers = {
        f"${outputs + i}": np.ascontiguousarray(argument.data).reshape(-1).view(np.uint32)
        for i, argument in enumerate(arguments)
    }
    for name, operands in re.findall(r"(?:^|(?<=;))\s*([a-z][\w.]+) ([^;]+);", asm):
        target, *sources = (operand.strip() for operand in operands.split(","))
        values = [registers[s] if s in registers else np.uint32(int(s, 0)) for s in sources]
        registers[target] = PTX[name](*values).astype(np.uint32)
    words_per_result, results = outputs // len(types), []
    for i, result_type in enumerate(types):
        words = np.stack(
            [registers[f"${i * words_per_result + j}"] for j in range(words_per_result)], -1
        )
        data = words.view(interpreter._get_np_dtype(result_type.scalar))
        results.append(TensorHandle(data.reshape(arguments[0].data.shape), result_type.scalar))
    return SimpleNamespace(get_result=results.__getitem__)


def patch_interpreter():
    binary_op = InterpreterBuilder.binary_op
    patch_tensor, patch_language = interpreter._patch_lang_tensor, interpreter._patch_lang
    semantic_dot_scaled = interpreter.TritonSemantic.dot_scaled
    patched = set()

    def bf16_aware_op(self, left, right, op):
        if left.dtype.scalar != tl.bfloat16:
            return binary_op(self, left, right, op)
        return TensorHandle(from_float(op(floats(left), floats(right)), tl.bfloat16), tl.bfloat16)

    def patch_index(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def patch_once(function):
        # Every call of a helper patches `tl` again, which would be most of a test's time.
        if sys._getframe(1).f_locals["self"].__class__ is interpreter.GridExecutor:
            patched.clear()
        elif function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch_language(function)

    def wrap_formats(
        self, left, left_scales, left_format, right, right_scales, right_format, *rest
    ):
        left_format, right_format = tl.constexpr(left_format), tl.constexpr(right_format)
        return semantic_dot_scaled(
            self, left, left_scales, left_format, right, right_scales, right_format, *rest
        )

    interpreter._convert_float = lambda data, old, new, _: from_float(to_float(data, old), new)
    interpreter._patch_lang_tensor = patch_index
    interpreter._patch_lang = patch_once
    interpreter.TritonSemantic.dot_scaled = wrap_formats
    cuda.gdc_wait = cuda.gdc_launch_dependents = lambda: None  # Kernels never overlap here.
    ragged_tma.store_ragged = store_ragged
    InterpreterBuilder.binary_op = bf16_aware_op
    InterpreterBuilder.get_bf16 = lambda self, x: TensorHandle(
        from_float([x], tl.bfloat16), tl.bfloat16
    )
    InterpreterBuilder.create_fma = fused_multiply_add
    InterpreterBuilder.create_dot = dot
    InterpreterBuilder.create_dot_scaled = dot_scaled
    InterpreterBuilder.create_descriptor_reduce = descriptor_add
    InterpreterBuilder.create_inline_asm = inline_asm
