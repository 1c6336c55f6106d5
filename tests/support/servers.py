"""How vLLM 0.36 and SGLang 1.0.1 name a model's modules and match exclusions, as read there."""

from fnmatch import fnmatchcase

_FUSED = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv_proj"),
    **dict.fromkeys(("gate_proj", "up_proj"), "gate_up_proj"),
    **dict.fromkeys(("in_proj_qkv", "in_proj_z"), "in_proj_qkvz"),
    **dict.fromkeys(("in_proj_b", "in_proj_a"), "in_proj_ba"),
}
_VLLM_MULTIMODAL_ROOTS = {
    "model.visual.": "visual.",
    "model.language_model.": "language_model.model.",
}


def vllm_excludes(weight, entries):
    """vLLM widens `name*` to `name` and `name.*`, then tries substrings and wildcards."""
    module = _vllm_name(_fused_module(weight))
    widened = [entry[:-1] for entry in entries if entry.endswith("*") and entry[-2] != "."]
    patterns = map(_vllm_name, entries + widened)
    return any(pattern in module or fnmatchcase(module, pattern) for pattern in patterns)


def sglang_excludes(weight, entries, model_type):
    """SGLang matches a wildcard against the whole name or one part, and a plain path anywhere."""
    module = _fused_module(weight)
    if model_type == "mixtral" and module.startswith("model.layers."):
        module = module.removeprefix("model.")
    return any(
        f".{entry}." in f".{module}."
        or any(fnmatchcase(name, entry) for name in (module, *module.split(".")))
        for entry in entries
    )


def _fused_module(weight):
    """Both servers hold a layer's experts in one module, and fuse projections of one input."""
    block, experts, _ = weight.partition(".experts.")
    if experts:
        return f"{block}.experts"
    *path, last = weight.removesuffix(".weight").split(".")
    return ".".join([*path, _FUSED.get(last, last)])


def _vllm_name(name):
    for root, renamed in _VLLM_MULTIMODAL_ROOTS.items():
        name = name.replace(root, renamed)
    return name
