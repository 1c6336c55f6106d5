"""Config overrides for random models with the shapes of published ones."""

QWEN3_30B_A3B = (
    *("model.path=null", "model.layers=48", "model.hidden_size=2048", "model.vocab_size=151936"),
    *("model.heads=32", "model.kv_heads=4", "model.head_dim=128"),
    *("model.experts=128", "model.top_k=8", "model.expert_width=768"),
)
QWEN3_235B_A22B = (
    *QWEN3_30B_A3B,
    *("model.layers=94", "model.hidden_size=4096", "model.heads=64", "model.expert_width=1536"),
)
