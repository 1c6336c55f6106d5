"""How the tools name a precision setting."""


def precision_keys(name: str) -> list[str]:
    """The overrides for a recipe, which may name its backward after a plus sign: `nvfp4+fp8`."""
    recipe, _, backward = name.partition("+")
    return [f"precision.recipe={recipe}", *([f"precision.backward={backward}"] if backward else [])]
