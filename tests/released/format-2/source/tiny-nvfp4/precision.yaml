precision:
  recipe: nvfp4
  bf16_first_layers: 0
  bf16_last_layers: 0
  backward: dequantized
  kv_cache: bf16
