"""The commands and their flags, as the real parser takes them. `--flag=` takes a value."""

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from surface import Names, product


def read(scratch: Path) -> Names:
    app = product.app()
    spell = product.find("shardmesh_cli", "translate")
    problems_type = product.find("shardmesh_common", "Problems")
    tables = sys.modules[product.find("shardmesh_cli", "VllmFlag").__module__]

    def translate(words: list[str]) -> list[str] | None:
        """None if something is refused."""
        spelt = spell(app, words, problems := problems_type())
        return None if problems else spelt

    # Another name of a command is one of the words in the file that spells them.
    words = {x for x in product.strings_beside(spell) if re.fullmatch(r"[a-z][\w-]*", x)}
    commands = {name for name in app if not name.startswith("-")}
    aliases = {word for word in words if translate([word]) in [[x] for x in commands]}
    names = {"shardmesh": {*app} | aliases}
    for command in sorted(commands):
        arguments = app[command].assemble_argument_collection(
            default_parameter=app.default_parameter
        )
        flags = {*_own(arguments)}
        values = dict.fromkeys(sorted(_long_names(arguments) - {"config"}), "1")
        if "--tensor-parallel-size=" in flags:
            flags |= {*_of_vllm(command, flags, tables, translate)}
            values = {
                word: "null" for word in tables.VLLM_FLAGS if {f"--{word}", f"--{word}="} & flags
            } | values
        names[f"shardmesh {command}"] = flags
        names[f"shardmesh {command}, environment"] = _variables(arguments)
        names[f"shardmesh {command}, config file"] = _keys(arguments, values, scratch)
    return names


def _own(arguments: Any) -> Iterator[str]:
    for one in arguments:
        if one.children or not one.parse:
            continue
        ending = "" if one.is_flag() else "="
        yield from (name + ending for name in one.names if name.startswith("-"))
        label = one.name if one.name.startswith("-") else f"argument {one.index + 1}"
        if one.index is not None:
            yield f"argument {one.index + 1}" + ("" if label[0] != "-" else f" is {label}")
        yield from (f"{label}={choice}" for choice in one.get_choices(force=True) or ())


def _of_vllm(command: str, own: set[str], tables: Any, translate: Any) -> Iterator[str]:
    """They are spelled as the parser's own are, so one may become a real flag."""

    def left_of(*given: str) -> list[str] | None:
        spelt = translate([command, *given])
        return spelt and spelt[1:]

    if left_of("--max_model_len", "1") == ["--max-model-len", "1"]:
        yield "--max_model_len="
    for flag in tables.SHORT_FLAGS:
        match left_of(flag, "1"):
            case [real, "1"] if real in own or f"{real}=" in own:
                yield f"{flag} is {real}"
    for name, about in tables.VLLM_FLAGS.items():
        flag, takes_value = f"--{name}", bool(about.arity)
        if choices := [x for x in about.harmless_values if left_of(flag, x) is not None]:
            yield from (f"{flag}=", *(f"{flag}={choice}" for choice in choices))
        elif left_of(flag, *["1"] * takes_value) is not None:
            yield flag + "=" * takes_value


def _long_names(arguments: Any) -> set[str]:
    return {x.name[2:] for x in arguments if x.name.startswith("--") and not x.children}


def _fill(arguments: Any, variables: dict[str, str]) -> set[str]:
    """The flags to which the environment and the config file give a value."""
    fill = product.find("shardmesh_cli", "fill_from_environment_and_file")
    problems = product.find("shardmesh_common", "Problems")()
    for one in arguments:
        one.tokens.clear()
    with mock.patch.dict(os.environ, variables):
        fill(product.app(), {x.name[2:]: x for x in arguments if x.name[:2] == "--"}, problems)
    problems.raise_all()
    return {one.name[2:] for one in arguments if one.tokens}


def _variables(arguments: Any) -> set[str]:
    """--config is left out here, since every key of the config file depends on it."""
    names = _long_names(arguments) - {"config"}
    variables = {name: f"SHARDMESH_{name.upper().replace('-', '_')}" for name in names}
    taken = _fill(arguments, dict.fromkeys(variables.values(), "1"))
    return {variables[name] for name in names & taken}


def _keys(arguments: Any, values: dict[str, str], scratch: Path) -> set[str]:
    """Those of a config file that reach their flags, or that the command has no flag for."""
    (file := scratch / "config.yaml").write_text("".join(f"{k}: {v}\n" for k, v in values.items()))
    try:
        taken = _fill(arguments, {"SHARDMESH_CONFIG": str(file)})
    except Exception:  # one key is refused, so each half is tried alone
        items = list(values.items())
        halves = (items[::2], items[1::2]) if len(items) > 1 else ()
        return {key for half in halves for key in _keys(arguments, dict(half), scratch)}
    return values.keys() - (_long_names(arguments) - taken)
