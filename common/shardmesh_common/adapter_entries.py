"""How routers and schedulers agree on the adapters: for each name, the latest change wins."""

from shardmesh_protos.v1.dispatch_pb2 import AdapterEntry

MAX_NAME_CHARS = 200
_REMEMBERED_UNLOADS = 1024


def is_adapter_name(name: str) -> bool:
    return 0 < len(name) <= MAX_NAME_CHARS and name.isprintable() and name == name.strip()


def is_news(entries: dict[str, AdapterEntry], entry: AdapterEntry) -> bool:
    known = entries.get(entry.name)
    return entry.stamp > (known.stamp if known else 0)


def record(entries: dict[str, AdapterEntry], entry: AdapterEntry) -> None:
    """Unloads are remembered too, or a cell that has missed one would bring the adapter back."""
    if not is_news(entries, entry):
        return
    entries[entry.name] = AdapterEntry()
    entries[entry.name].CopyFrom(entry)  # a view would keep its whole message alive
    unloads = sorted((one.stamp, one.name) for one in entries.values() if not one.location)
    for _, name in unloads[:-_REMEMBERED_UNLOADS]:
        del entries[name]
