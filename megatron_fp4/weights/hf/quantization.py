"""Refuse a quantised model that cannot be loaded, from its JSON files. This imports no torch."""

from fnmatch import fnmatchcase

from megatron_fp4.errors import UserError
from megatron_fp4.families.architecture import Architecture
from megatron_fp4.families.hf_config import HFConfig
from megatron_fp4.families.parameters import HFParts, Kind
from megatron_fp4.weights.hf.configs import NVFP4_ALGORITHMS

_ADVICE = "Use its BF16 version, or one in which only the experts are in ModelOpt's NVFP4."


def check_quantization(architecture: Architecture, hf: HFConfig, modelopt: HFConfig) -> None:
    """Refuse any quantisation other than ModelOpt's NVFP4 on the experts or a dense model's MLPs.

    hf, modelopt: the contents of config.json and of hf_quant_config.json. A model may declare its
        quantisation in either or in both.
    """
    declared = [hf.get("quantization_config") or {}]
    in_own_file = modelopt.get("quantization") or modelopt
    if in_own_file.get("quant_algo"):  # It is null if only the KV cache is quantised.
        declared.append(in_own_file | {"quant_method": "modelopt"})
    exclusions: list[list[str]] = []
    for settings in filter(None, declared):
        method = settings.get("quant_method", "an unnamed method")
        algorithm = settings.get("quant_algo")
        if method not in ("modelopt", "modelopt_fp4") or algorithm not in NVFP4_ALGORITHMS:
            name = f"{method} ({algorithm})" if algorithm else method
            raise UserError(
                f"The model is quantised with {name}, which is not supported. {_ADVICE}"
            )
        exclusions += [
            settings[key] or [] for key in ("ignore", "exclude_modules") if key in settings
        ]
    if exclusions:
        _check_excluded(architecture, [pattern for listed in exclusions for pattern in listed])


def _check_excluded(architecture: Architecture, patterns: list[str]) -> None:
    """Refuse a model unless `patterns` exclude every projection that we compute in BF16.

    Routers and the LM head are left to the reader of the weights, since a model may leave them
    unquantised without listing them.
    """

    def is_excluded(module: str) -> bool:
        return any(pattern in module or fnmatchcase(module, pattern) for pattern in patterns)

    def quantized_modules(form: HFParts) -> list[str]:
        modules = (name.removesuffix(".weight") for name in form.shapes)
        return [module for module in modules if form.are_matrices and not is_excluded(module)]

    for parameter in architecture.parameters.values():
        if parameter.kind is Kind.PROJECTION and not parameter.quantized:
            by_form = [quantized_modules(form) for form in parameter.forms]
            if all(by_form):
                raise UserError(
                    f"The model has {by_form[0][0]} in NVFP4, which is not supported. {_ADVICE}"
                )
