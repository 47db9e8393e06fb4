"""How a client's data is checked, and how the field at fault is named."""

from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from shardmesh_router.api.json_limits import TooManyParts, parse_json
from shardmesh_router.errors import Invalid

_MAX_FIELDS = 200

Schema = TypeVar("Schema", bound=BaseModel)
Json = dict[str, Any]


def one_of(kinds: str) -> WrapValidator:
    """For a union, whose own errors would name each of its members."""
    return only(f"Give {kinds}")


def only(why: str) -> WrapValidator:
    """Replaces the errors of a type."""

    def check(value: object, handler: ValidatorFunctionWrapHandler) -> object:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(why) from None

    return WrapValidator(check)


def whole_as_int(value: object) -> object:
    """Some languages write every number as `3.0`. A field for floats takes an int too."""
    return int(value) if type(value) is float and value.is_integer() else value


def _parsed(value: object) -> object:
    try:
        return parse_json(value.encode()) if isinstance(value, str) else value
    except TooManyParts:
        raise
    except ValueError as error:
        raise ValueError(f"It is not valid JSON: {error}") from None


JsonObject = Annotated[Json, BeforeValidator(_parsed, json_schema_input_type=Json | str)]

Whole = Annotated[int, BeforeValidator(whole_as_int)]  # for a list's items


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)
    # Fields that cannot change the output.
    ignored: ClassVar[set[str]] = {
        *("user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"),
        *("prompt_cache_retention", "prompt_cache_options", "include_obfuscation", "cache_control"),
    }
    # Unsupported fields are refused, except with a value that asks for nothing.
    neutral: ClassVar[dict[str, list[object]]] = {
        "annotations": [[]],
        "best_of": [1],
        "length_penalty": [1],
        "modalities": [["text"]],
        "parallel_tool_calls": [True, False],
        "suffix": [""],
        "tool_calls": [[]],
        "tool_choice": ["none", "auto"],
        "tools": [[]],
        "use_beam_search": [False],
    }

    @model_validator(mode="before")
    @classmethod
    def _drop_ignored(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        if len(data) > _MAX_FIELDS:  # pydantic would take seconds to name every unknown one
            raise ValueError(f"An object has over {_MAX_FIELDS} fields")
        known = cls.__pydantic_fields__
        return {
            key: whole_as_int(value)
            for key, value in data.items()
            if value is not None
            and key not in cls.ignored
            and (key in known or value not in cls.neutral.get(key, ()))
        }


class Replayed(Strict):
    """A part of an earlier reply. Clients and proxies add keys of their own to those."""

    model_config = ConfigDict(extra="ignore")


def refusing(why: str) -> BeforeValidator:
    """For a field that gets its own explanation, unless its value asks for nothing."""

    def check(value: object) -> None:
        if value:
            raise ValueError(why)

    return BeforeValidator(check)


def validate(schema: type[Schema], data: Any) -> Schema:
    """Check a client's data. The error names the field, and never repeats its value."""
    try:
        return schema.model_validate(data)
    except ValidationError as error:
        first = error.errors(include_input=False, include_url=False)[0]
        path = "".join(
            f"[{part}]" if isinstance(part, int) else f".{part}" for part in first["loc"]
        )
        message = first["msg"].removeprefix("Value error, ")
        if first["type"] == "extra_forbidden":
            is_old_name = path.startswith(".guided_")
            fix = "Use structured_outputs" if is_old_name else "Leave it out"
            message = f"This field is not supported. {fix}"
        raise Invalid(f"{message}.", path.lstrip(".")[:100] or "body") from None
