"""Recipe names on the benchmarks' command line."""


def precision_keys(name: str) -> list[str]:
    """Return the config overrides for `RECIPE[+BACKWARD]`, such as `nvfp4+fp8`."""
    recipe, _, backward = name.partition("+")
    return [f"precision.recipe={recipe}", *([f"precision.backward={backward}"] if backward else [])]
