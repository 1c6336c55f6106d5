"""The base class of the config's sections, and the value types that they share."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from megatron_fp4.redaction import remember_secrets


def _expand_home(value: Any) -> Any:
    if not isinstance(value, str | Path):
        return value
    if not str(value).strip():
        raise ValueError("name a folder; the current one is `.`")
    try:
        return Path(value).expanduser()
    except RuntimeError:
        raise ValueError("there is no such home folder") from None


Folder = Annotated[Path, BeforeValidator(_expand_home)]
Count = Annotated[int, Field(ge=1)]
CountOrZero = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
TopP = Annotated[float, Field(gt=0, le=1)]
Beta = Annotated[float, Field(ge=0, lt=1)]
# A list of strings, for which a single string may stand.
Strings = Annotated[list[str], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]


class Section(BaseModel):
    """An immutable group of config keys. Unknown keys are refused.

    The docstring under each key becomes its row in docs/configuration.md, by way of
    tools/config_reference.py.
    """

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
        hide_input_in_errors=True,
    )

    def model_post_init(self, _context: Any) -> None:
        remember_secrets(self.__dict__)

    def __setstate__(self, state: dict[Any, Any]) -> None:
        """A worker process gets its sections pickled, and must hide their secrets too."""
        super().__setstate__(state)
        remember_secrets(self.__dict__)
