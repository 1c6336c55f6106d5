"""Call an advantage or a loss function, built in or the user's, with the arguments it names."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

from megatron_fp4.config.training import AlgorithmConfig
from megatron_fp4.errors import UserError
from megatron_fp4.workers.importing import describe_exception, load_callable


class Plugin:
    """The function that the config key `algorithm.KEY` names. It runs in the rank's own process.

    Its first parameter, under any name, takes the main argument. The others take, by name, any of
    `offered`, `config` and the keys of `algorithm.kwargs`.

    label: what error messages call the function.
    kwargs: those of `algorithm.kwargs` that it takes.
    required: those of `offered` that it cannot be called without.
    """

    def __init__(
        self,
        config: AlgorithmConfig,
        key: str,
        builtins: Mapping[str, Callable[..., Any]],
        main: str,
        offered: Collection[str],
    ) -> None:
        spec = getattr(config, key)
        self.label = f"algorithm.{key}={spec}"
        self.function = builtins.get(spec) or load_callable(spec, f"algorithm.{key}")
        if hidden := sorted(config.kwargs.keys() & {main, *offered, "config"}):
            raise UserError(f"algorithm.kwargs would hide the argument {hidden[0]}. Rename it.")

        is_module = hasattr(self.function, "forward")  # A torch module's own signature is generic.
        signature = inspect.signature(self.function.forward if is_module else self.function)  # type: ignore[attr-defined]
        parameters = list(signature.parameters.values())
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        names = [parameter.name for parameter in parameters]
        self.kwargs = {k: v for k, v in config.kwargs.items() if takes_all or k in names}
        self._constants = self.kwargs | ({"config": config} if "config" in names else {})
        self._wanted = [name for name in offered if takes_all or name in names]
        self.required = {p.name for p in parameters[1:] if p.default is p.empty} & {*offered}
        try:
            signature.bind(None, **dict.fromkeys(self._wanted), **self._constants)
        except TypeError:
            raise UserError(
                f"{self.label} takes ({', '.join(names)}). Change it to take {main} first, and "
                f"then any of ({', '.join(offered)}, config). Other arguments need a default, or "
                "a value in algorithm.kwargs."
            ) from None

    def __call__(self, main: Any, arguments: Mapping[str, Callable[[], Any]]) -> Any:
        """Call the function. Only those `arguments` that it takes are computed."""
        values = {name: arguments[name]() for name in self._wanted if name in arguments}
        try:
            return self.function(main, **values, **self._constants)
        except Exception as error:
            raise self.error(f"raised {describe_exception(error)}") from error

    def error(self, problem: str) -> UserError:
        return UserError(f"{self.label} {problem}.")
