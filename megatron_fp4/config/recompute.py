"""How much of a layer's forward is computed again in its backward, to save memory."""

from enum import IntEnum


class Recompute(IntEnum):
    """The levels, in rising order of time for each byte saved. A level includes those below it.

    ROWWISE: norms, RoPE, convolutions, gates, SwiGLU with its quantiser, and TP's collectives.
    QKV: the mixer's input projections.
    GATE_UP: the first projection of the experts and of BF16 MLPs.
    LAYER: the whole forward, attention and the dispatch included. Only the layer's input is kept.
    """

    NOTHING = 0
    ROWWISE = 1
    QKV = 2
    GATE_UP = 3
    LAYER = 4


# The level of each layer of a pipeline stage.
Levels = tuple[Recompute, ...]
