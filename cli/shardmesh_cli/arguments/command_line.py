"""Lets a command line that was written for vLLM work here, or says all that cannot."""

import re
import typing
from dataclasses import dataclass, field

from cyclopts import App, Argument

from shardmesh_cli.arguments.settings import LISTS, OBJECTS, Settings, close_flag, joined
from shardmesh_cli.arguments.vllm_flags import SHORT_FLAGS, VLLM_FLAGS
from shardmesh_common.errors import Problems

_FOR_THE_PARSER = {"--help", "-h", "--version"}
_flags: dict[str, dict[str, Argument]] = {}


@dataclass
class _Given:
    flag: str  # as it is passed on, or empty for an argument
    values: list[str] = field(default_factory=list)
    has_equals: bool = False

    @property
    def name(self) -> str:
        return self.flag.removeprefix("--").partition(".")[0]

    def words(self) -> list[str]:
        value = joined(self.name, self.values)
        if self.flag and (self.has_equals or value.startswith("-")):
            return [f"{self.flag}={value}"]
        return [self.flag] * bool(self.flag) + [value] * bool(self.values)


def flags_of(app: App, command: str) -> dict[str, Argument]:
    """By each of their spellings."""
    if command not in _flags:
        found = app[command].assemble_argument_collection(default_parameter=app.default_parameter)
        _flags[command] = {name: one for one in found if not one.children for name in one.names}
    return _flags[command]


def commands_of(app: App) -> list[str]:
    return [command for command in app if not command.startswith("-")]


def translate(app: App, arguments: list[str], problems: Problems) -> list[str]:
    """Spell flags as the parser knows them, and take out those that it does not have."""
    command, *words = arguments or [""]
    command = "batch" if command == "run-batch" else command
    if command not in commands_of(app) or _FOR_THE_PARSER.intersection(words):
        return [command, *words] if arguments else []
    own = flags_of(app, command)
    settings, kept = Settings([flag[2:] for flag in own], problems), list[_Given]()
    for one in _read(words, own):
        name, value = one.name, joined(one.name, one.values)
        plain = name.removeprefix("no-") if name not in VLLM_FLAGS else name
        if one.flag in own and _arity(one, own) and not one.values:
            problems.append(f"{one.flag} needs a value.")
        elif not one.flag or one.flag in own:
            kept.append(one)
        elif f"--{name}" in own and name in OBJECTS:
            settings.add_key(one.flag[2:], value)
        elif plain in VLLM_FLAGS:
            value = value if one.values else str(plain == name).lower()
            if renamed := settings.from_vllm(plain, value):
                kept.append(_Given(f"--{renamed[0]}", [renamed[1]], has_equals=True))
        else:
            problems.append(_unknown(app, command, one.flag))
    objects = settings.objects({one.name: joined(one.name, one.values) for one in kept})
    kept = [one for one in kept if one.name not in objects]
    kept += [_Given(f"--{name}", [text]) for name, text in objects.items()]
    return [command, *(word for one in kept for word in one.words())]


def _read(words: list[str], own: dict[str, Argument]) -> list[_Given]:
    found: list[_Given] = []
    for index, word in enumerate(words):
        last = found[-1] if found else _Given("")
        arity = _arity(last, own) if last.flag and not last.has_equals else ""
        if word == "--":
            return [*found, *(_Given("", [one]) for one in words[index:])]
        if re.match(r"--?[a-zA-Z]", word):
            found.append(_flag(word, own))
        elif arity == "+" or (arity and not last.values):
            last.values.append(word)
        else:
            found.append(_Given("", [word]))
    # A model may follow a flag that takes several values.
    first = next((one for one in own.values() if one.index == 0), None)
    if first and first.required and not any(x.flag in ("", *first.names) for x in found):
        for one in reversed(found):
            if len(one.values) > 1:
                return [*found, _Given("", [one.values.pop()])]
    return found


def _flag(word: str, own: dict[str, Argument]) -> _Given:
    flag, equals, value = word.partition("=")
    if level := re.fullmatch(r"-O(\d?)", flag):
        flag, equals, value = (
            "--optimization-level",
            equals or "=" * len(level[1]),
            value or level[1],
        )
    name, dot, keys = flag.partition(".")
    if word[:2] in own and word[2:3] not in ("", "=") and name not in SHORT_FLAGS:  # as in -oFILE
        return _Given(word[:2], [word[2:]])
    if name in SHORT_FLAGS and name not in own:
        name = f"--{SHORT_FLAGS[name]}"
    return _Given(name.replace("_", "-") + dot + keys, [value] if equals else [], bool(equals))


def _arity(given: _Given, own: dict[str, Argument]) -> str:
    """An unknown flag takes all words up to the next flag, so that it is the only complaint."""
    if "." in given.flag:
        return "="
    if argument := own.get(given.flag):
        is_switch = bool in (argument.hint, *typing.get_args(argument.hint))
        return "" if is_switch else "+" if given.name in LISTS else "="
    known = VLLM_FLAGS.get(given.name) or VLLM_FLAGS.get(given.name.removeprefix("no-"))
    return known.arity if known else "+"


def _unknown(app: App, command: str, flag: str) -> str:
    said = f"`shardmesh {command}` has no flag {flag}."
    if close := close_flag(flag, flags_of(app, command)):
        return f"{said} Did you mean {close}?"
    services = [one for one in ("router", "scheduler", "worker") if flag in flags_of(app, one)]
    return f"{said} It is for the {services[0]}." if services else f"{said} --help lists its flags."
