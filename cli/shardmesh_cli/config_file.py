"""The --config file: a YAML mapping from flag names to values."""

import difflib
from collections.abc import Collection
from pathlib import Path

import yaml

from shardmesh_common.errors import OperatorError
from shardmesh_common.text_files import read_text

_NULL = "tag:yaml.org,2002:null"


def read_config(file: Path, known: Collection[str]) -> dict[str, str]:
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
    for key, value in root.value:
        place = f"--config: line {key.start_mark.line + 1} of {file}"
        name = str(key.value).strip().lstrip("-").replace("_", "-").lower()
        if name not in known:
            close = difflib.get_close_matches(name, known, 1)
            hint = f"Did you mean {close[0]}?" if close else "--help lists them."
            raise OperatorError(f"{place}: {name!r} is not a flag. {hint}")
        if name in values:
            raise OperatorError(f"{place}: {name} is set a second time. Keep one.")
        if not isinstance(value, yaml.ScalarNode):
            raise OperatorError(f"{place}: {name} takes a single value.")
        if value.tag != _NULL:
            values[name] = value.value.strip()
    return values
