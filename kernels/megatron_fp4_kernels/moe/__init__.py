"""The MoE layer around the experts' GEMMs: routing, permutation, dispatch, SwiGLU and combine."""
