"""What every set of options shares: it is frozen, and its errors are `InputError`s."""

import reprlib
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from dasknw.errors import InputError, suggestion

_brief = reprlib.Repr()
_brief.maxstring = 80


class Options(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, defer_build=True
    )

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise InputError("\n".join(map(self._explain, error.errors()))) from None

    @classmethod
    def _explain(cls, fault: Mapping[str, Any]) -> str:
        remedy = fault["ctx"]["error"] if fault["type"] == "value_error" else f"{fault['msg']}."
        if not fault["loc"]:
            return str(remedy)
        option = fault["loc"][0]
        if option not in cls.model_fields:
            return f"Unknown option {option!r}. {suggestion(option.lower(), cls.model_fields)}"
        if not cls.model_fields[option].repr:  # it may hold a secret
            return f"{option} is not valid. {remedy}"
        return f"{option} = {_brief.repr(fault['input'])} is not valid. {remedy}"
