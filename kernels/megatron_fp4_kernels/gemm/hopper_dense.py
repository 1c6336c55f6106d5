"""The Hopper GEMM on BF16 weights for a decode step's rows.

Such a GEMM is a few microseconds of reading weights, which depend on no earlier kernel. So a
program fills its shared memory with them while the previous kernels still run. Its registers are
capped so that it fits on an SM beside them. One warp loads, and one warpgroup multiplies.
Reduction order: one FP32 sum over K ascending, which gives the streamed GEMM's bits.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)

from ..runtime import warp_groups as wg
from ..runtime.descriptors import tile_descriptor
from ..runtime.launch import quick_launch
from ..runtime.pdl import await_inputs, launch_dependents
from ..runtime.sizes import cdiv
from ..runtime.tiles import Tile
from ..runtime.triton_compat import tma_load

_SWIZZLED = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16)


def hopper_dense_gemm(x: Tensor, weight: Tensor, out: Tensor, tile: Tile) -> None:
    """Write `x @ weight.T` to `out` [rows, N], for `x` [rows, K] and `weight` [N, K] BF16."""
    # In a layer, only QKV has more outputs than inputs. RoPE follows it, and gains from an early
    # launch at a small batch, because it can load its tables while this GEMM runs.
    launches_early = len(x) <= 8 and len(weight) > x.shape[1]
    _dense_gemm[(cdiv(len(x), tile.rows), cdiv(len(weight), tile.columns))](
        tile_descriptor(x, (tile.rows, tile.depth), _SWIZZLED),
        tile_descriptor(weight, (tile.columns, tile.depth), _SWIZZLED),
        out, len(x), len(weight), cdiv(x.shape[1], tile.depth), tile.stages, launches_early,
        num_warps=4, maxnreg=max(64, 40 + tile.rows // 2), launch_pdl=True,
    )  # fmt: skip


@quick_launch
@gluon.jit(do_not_specialize=["rows"])
def _dense_gemm(
    x: tma.tensor_descriptor, weight: tma.tensor_descriptor, out: gl.tensor, rows: gl.int32,
    N: gl.constexpr, STEPS: gl.constexpr, STAGES: gl.constexpr, LAUNCHES_EARLY: gl.constexpr,
) -> None:  # fmt: skip
    stages = (wg.allocate_blocks(x, STAGES), wg.allocate_blocks(weight, STAGES))
    ring = wg.allocate_ring(stages, STAGES, CONSUMERS=1)
    gl.warp_specialize(
        [
            (_consumer, (ring, out, rows, N, STEPS)),
            (_producer, (ring, x, weight, STEPS, LAUNCHES_EARLY)),
        ],
        worker_num_warps=(1,),
        worker_num_regs=(40,),
    )


@gluon.jit
def _producer(
    ring: wg.Ring, x: tma.tensor_descriptor, weight: tma.tensor_descriptor, STEPS: gl.constexpr,
    LAUNCHES_EARLY: gl.constexpr,
) -> None:  # fmt: skip
    PRELOADED: gl.constexpr = min(ring.full.shape[0], STEPS)
    for step in range(PRELOADED):
        _start_stage(ring, step, x, weight)
    await_inputs(LAUNCH_DEPENDENTS=False)
    if LAUNCHES_EARLY:  # After the wait, so that the tables that RoPE reads early are complete.
        launch_dependents()
    for step in range(STEPS):
        if step >= PRELOADED:
            _start_stage(ring, step, x, weight)
        stage = wg.stage_of(ring, step)
        at = [gl.program_id(0) * x.block_shape[0], step * x.block_shape[1]]
        tma_load(x, at, ring.full.index(stage), ring.buffers[0].index(stage))
    launch_dependents()


@gluon.jit
def _start_stage(
    ring: wg.Ring, step: gl.tensor, x: tma.tensor_descriptor, weight: tma.tensor_descriptor
) -> None:
    """Claim a step's stage for both operands, and start loading the weights."""
    full = wg.producer_acquire(ring, step)
    mbarrier.expect(full, x.block_type.nbytes + weight.block_type.nbytes)
    at = [gl.program_id(1) * weight.block_shape[0], step * weight.block_shape[1]]
    tma_load(weight, at, full, ring.buffers[1].index(wg.stage_of(ring, step)))


@gluon.jit
def _consumer(
    ring: wg.Ring, out: gl.tensor, rows: gl.tensor, N: gl.constexpr, STEPS: gl.constexpr
) -> None:
    x, weight = ring.buffers
    BM: gl.constexpr = x.shape[1]
    BN: gl.constexpr = weight.shape[1]
    zeros = gl.zeros((BN, BM), gl.float32, wg.mma_layout(BM))
    pending = warpgroup_mma_init(zeros)
    await_inputs(LAUNCH_DEPENDENTS=False)
    for step in range(STEPS):
        wg.consumer_wait(ring, step)
        stage = wg.stage_of(ring, step)
        right = x.index(stage).permute((1, 0))
        pending = warpgroup_mma(weight.index(stage), right, pending, is_async=True)
        # This waits only for the previous step. Naming `pending` would make ptxas wait for all.
        warpgroup_mma_wait(1, (zeros,))
        wg.consumer_release(ring, step - 1, step > 0)
    acc = warpgroup_mma_wait(0, (pending,))
    m = gl.program_id(0) * BM + gl.arange(0, BM, gl.SliceLayout(0, wg.mma_layout(BM)))[None, :]
    n = gl.program_id(1) * BN + gl.arange(0, BN, gl.SliceLayout(1, wg.mma_layout(BM)))[:, None]
    gl.store(out + m.to(gl.int64) * N + n, acc, (m < rows) & (n < N))
