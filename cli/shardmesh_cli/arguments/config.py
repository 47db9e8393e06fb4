"""Values for the flags that the command line left out: from the environment, then --config."""

import json
import os
from collections.abc import Collection
from pathlib import Path

import yaml
from cyclopts import App, Argument, Token

from shardmesh_cli.arguments.command_line import commands_of, flags_of
from shardmesh_cli.arguments.settings import LISTS, OBJECTS, Settings, close_flag, is_false, joined
from shardmesh_cli.arguments.vllm_flags import VLLM_FLAGS
from shardmesh_common.errors import OperatorError, Problems
from shardmesh_common.text_files import read_text

_NULL = "tag:yaml.org,2002:null"
_MORE_LISTS = ("scheduler", "pipeline-layers")
_MAX_OBJECT_CHARS = 2**20


def fill_from_environment_and_file(
    app: App, flags: dict[str, Argument], problems: Problems
) -> None:
    for name, argument in flags.items():
        if not argument.tokens and (value := _from_environment(name)):
            argument.append(Token(keyword=_variable(name), value=value, source="env"))
    if "config" not in flags or not flags["config"].tokens:
        return
    # One file may configure every service, each of which takes its own keys.
    file = flags["config"].tokens[-1].value
    names = {
        flag[2:] for one in commands_of(app) for flag in flags_of(app, one) if flag[:2] == "--"
    }
    own = {name for name in names if not name.startswith("no-")} - {"config"}
    values = _read_config(Path(file), own, problems)
    settings = Settings(own, problems)
    for name in [name for name in values if name not in own]:
        is_reported = "tensor-parallel-size" in flags or VLLM_FLAGS[name].renamed
        if is_reported and (renamed := settings.from_vllm(name, values[name])):
            values.setdefault(*renamed)
    for name, value in (values | settings.objects(values)).items():
        if name in flags and not flags[name].tokens:
            flags[name].append(Token(keyword=name, value=value, source=file))


def _variable(flag: str) -> str:
    return f"SHARDMESH_{flag.upper().replace('-', '_')}"


def _from_environment(flag: str) -> str:
    value = os.environ.get(_variable(flag), "").strip()
    # Kubernetes sets SHARDMESH_PORT=tcp://... in every pod near a Service named shardmesh.
    return "" if value.startswith("tcp://") else value


def _read_config(file: Path, own: Collection[str], problems: Problems) -> dict[str, str]:
    """Values stay as they were typed, so they mean what they would on the command line."""
    text = read_text(file, "--config").replace("\xa0", " ")  # as web pages write spaces
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise OperatorError(f"--config: {file} is not valid YAML: {error}") from None
    if root is None:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise OperatorError(f"--config: {file} must have lines like `max-model-len: 4096`.")

    values: dict[str, str] = {}
    for key, node in root.value:
        place = f"--config: line {key.start_mark.line + 1} of {file}"
        given = str(key.value).strip().lstrip("-").replace("_", "-").lower()
        name = given if given in own else given.removeprefix("no-")
        if name not in own and name not in VLLM_FLAGS:
            close = close_flag(name, own)
            hint = f"Did you mean {close}?" if close else "--help lists the flags."
            problems.append(f"{place}: {given!r} is not a flag. {hint}")
        elif name in values:
            problems.append(f"{place}: {name} is set a second time. Keep one.")
        elif (value := _text_of(name, node, is_own=name in own)) is None:
            problems.append(f"{place}: {name} takes a single value.")
        elif node.tag != _NULL:
            values[name] = value if name == given else str(is_false(value)).lower()
    return values


def _text_of(name: str, node: yaml.Node, *, is_own: bool) -> str | None:
    if isinstance(node, yaml.ScalarNode):
        return str(node.value).strip()
    is_list = isinstance(node, yaml.SequenceNode)
    has_objects = name == "lora-modules" and is_list
    if is_list and name in (*LISTS, *_MORE_LISTS) and not has_objects:
        items = [str(one.value).strip() for one in node.value if isinstance(one, yaml.ScalarNode)]
        return joined(name, items) if len(items) == len(node.value) else None
    if is_own and not has_objects and (is_list or name not in OBJECTS):
        return None
    text = ""
    try:  # in parts, since a few aliases can stand for gigabytes
        value = yaml.SafeLoader("").construct_document(node)
        for part in json.JSONEncoder(default=str).iterencode(value):
            if len(text := text + part) > _MAX_OBJECT_CHARS:
                return None
    except (yaml.YAMLError, ValueError, TypeError):
        return None
    return text
