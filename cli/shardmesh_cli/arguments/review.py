"""Completes a command's arguments, and reports everything that is wrong with them at once."""

from cyclopts import App, Argument, ArgumentCollection, CycloptsError, Token

from shardmesh_cli.arguments.config import fill_from_environment_and_file
from shardmesh_cli.arguments.settings import plain_value
from shardmesh_common.errors import Problems
from shardmesh_common.wording import listed

_KINDS = {int: "a whole number", float: "a number", bool: "true or false"}


def review(
    root: App,
    earlier: Problems | None,
    _command: App,
    _: tuple[str, ...],
    arguments: ArgumentCollection,
) -> None:
    """`earlier` has the problems of the command line's spelling."""
    problems = Problems(earlier or ())
    flags = {one.name[2:]: one for one in arguments if one.name.startswith("--")}
    fill_from_environment_and_file(root, flags, problems)
    values = {}
    for name, argument in flags.items():
        argument.tokens[:] = filter(None, (_plain(name, token) for token in argument.tokens))
        if argument.tokens and not argument.children:
            try:
                values[id(argument)] = argument.convert_and_validate()
            except CycloptsError:
                problems.append(_bad_value(argument))
    if not problems:
        return  # the command checks what it uses
    for group in (one for one in arguments if one.children):
        given = {x.field_info.name: values[id(x)] for x in group.children if id(x) in values}
        problems.attempt(group.hint(**given).check)
    problems.raise_all()


def _plain(name: str, token: Token) -> Token | None:
    value = plain_value(name, token.value)
    return None if value is None else token.evolve(value=value)


def _bad_value(argument: Argument) -> str:
    token = argument.tokens[-1]
    flag = argument.name if token.source == "cli" else f"{token.keyword} (from {token.source})"
    if len(argument.tokens) > 1:
        return f"{flag} is given more than once. Keep one."
    if choices := argument.get_choices(force=True):
        return f"{flag} {token.value} is not supported. It takes one of {listed(choices, 64)}."
    kinds = [argument.hint, *getattr(argument.hint, "__args__", ())]
    wanted = next((_KINDS[kind] for kind in kinds if kind in _KINDS), "another value")
    return f"{flag} takes {wanted}, not {token.value!r}."
