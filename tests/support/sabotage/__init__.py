"""Faults inside real workers and ranks. sitecustomize.py puts them there and lists them."""

import json
import os
from pathlib import Path

GIB = 2**30
# `constants` with which a mesh notices faults, shrinks and grows back within about a second.
HURRIED = {
    "shardmesh_common.network.dialling": {"_REDIAL_SECONDS": 0.1},
    "shardmesh_scheduler.resharding.policy": {"GRACE_SECONDS": 0.4, "_RETRY_SECONDS": 0.3},
    "shardmesh_scheduler.resharding.auto": {"_SETTLE_SECONDS": 0.4},
    "shardmesh_scheduler.membership.flapping": {"_HOLD_SECONDS": [0.2]},
    "shardmesh_scheduler.bring_up.lifecycle": {"_SHORT_LIFE_SECONDS": 0, "_RECHECK_SECONDS": 0.3},
    "shardmesh_scheduler.bring_up.group_members": {"_ANSWER_SECONDS": 0.75},
    "shardmesh_scheduler.bring_up.network.probing": {"_CONNECT_SECONDS": [0.2, 0.3]},
    "shardmesh_scheduler.bring_up.network.stalls": {"_CONNECTIONS_AFTER_SECONDS": 0.2},
    "shardmesh_worker.agent.rank_process": {"_STOPPED_SECONDS": 0.3, "_POLL_SECONDS": 0.2},
    "shardmesh_worker.agent.process_inspection": {"_TRIES": 2},
}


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
