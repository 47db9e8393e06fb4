"""A client's loading and unloading of adapters."""

from typing import Annotated

from pydantic import AfterValidator, Field

from shardmesh_common.adapter_entries import MAX_NAME_CHARS, is_adapter_name
from shardmesh_protos.v1.dispatch_pb2 import AdapterEntry
from shardmesh_router.errors import Invalid, TurnedOff, UnknownModel
from shardmesh_router.routing.cells import Cells
from shardmesh_router.validation import Strict

_OFF = "Loading and unloading adapters is off. Start the scheduler with --allowed-lora-sources."


def _name(name: str) -> str:
    if not is_adapter_name(name):
        raise ValueError(f"Give 1 to {MAX_NAME_CHARS} printable characters, not spaces at the ends")
    return name


def _path(path: str) -> str:
    if not path.isprintable():
        raise ValueError("It must have only printable characters")
    return path


class UnloadAdapterBody(Strict):
    ignored = Strict.ignored | {"lora_int_id"}
    lora_name: Annotated[str, AfterValidator(_name)]


class LoadAdapterBody(UnloadAdapterBody):
    lora_path: Annotated[str, Field(min_length=1, max_length=1024), AfterValidator(_path)]
    load_inplace: bool = False
    model: str = ""


async def load_adapter(cells: Cells, asked: LoadAdapterBody) -> None:
    catalog, name = cells.catalog, asked.lora_name
    if not (models := catalog.models()):
        raise catalog.unavailable()
    named = [catalog.model(asked.model)] if asked.model else models
    if not (bases := [one.card.name for one in named if one.card.changes_adapters]):
        raise TurnedOff(_OFF)
    if bases[1:]:
        raise Invalid(f"Adapters can be loaded on {', '.join(bases)}. Name one.", "model")
    for card in (one.card for one in models):
        if name in (card.name, *card.aliases):
            raise Invalid("A model has this name. Choose another.", "lora_name")
        if name in catalog.adapters.of(card.name) and not (
            asked.load_inplace and card.name in bases
        ):
            raise Invalid("It is loaded already. load_inplace replaces it.", "lora_name")
    await _change(cells, bases[0], name, asked.lora_path)


async def unload_adapter(cells: Cells, asked: UnloadAdapterBody) -> None:
    catalog, name = cells.catalog, asked.lora_name
    if not (cards := [one.card for one in catalog.models()]):
        raise catalog.unavailable()
    found = [card for card in cards if name in catalog.adapters.of(card.name) and name != card.name]
    if not any(card.changes_adapters for card in found or cards):
        raise TurnedOff(_OFF)
    if not found:
        raise UnknownModel("No adapter has this name.", "lora_name")
    await _change(cells, found[0].name, name, "")


async def _change(cells: Cells, model: str, name: str, location: str) -> None:
    """One cell checks it, and the others follow."""
    adapters = cells.catalog.adapters
    links = [one for one in cells.links if one.version.name == model and one.changes_adapters]
    if not links:
        raise cells.catalog.unavailable()
    asked = AdapterEntry(name=name, location=location, stamp=adapters.next_stamp(model, name))
    adapters.note(model, await max(links, key=lambda one: one.is_open).change_adapter(asked))
