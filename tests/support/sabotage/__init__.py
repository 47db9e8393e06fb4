"""Faults inside real workers and ranks. sitecustomize.py puts them there and lists them."""

import json
import os
from pathlib import Path

GIB = 2**30


class Sabotage:
    """Its orders are read when they apply, so a test can change them while the mesh runs."""

    def __init__(self, folder, **orders):
        self._file = Path(folder, "sabotage.json")
        self.env = {
            "PYTHONPATH": os.pathsep.join([str(Path(__file__).parent), *_python_path()]),
            "SABOTAGE": str(self._file),
            **({"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"} if "gpus" in orders else {}),
        }
        self._orders = {}
        self.order(**orders)

    def order(self, **orders):
        self._orders |= orders
        draft = self._file.with_suffix(".draft")
        draft.write_text(json.dumps(self._orders))
        draft.replace(self._file)


def gpu(name, *, free=80 * GIB, holders=(), exclusive=False):
    return {"uuid": f"GPU-{name}", "free": free, "holders": holders, "exclusive": exclusive}


def _python_path():
    return filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
