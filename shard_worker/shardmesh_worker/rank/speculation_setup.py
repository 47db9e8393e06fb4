"""Builds the proposer that a rank's settings ask for."""

from shardmesh_models.kv_layout import KvLayout
from shardmesh_protos.v1.membership_pb2 import RankSettings
from shardmesh_worker.backends.staging import StepLimits
from shardmesh_worker.distributed.stage import Stage
from shardmesh_worker.rank.kv_budget import CacheSize
from shardmesh_worker.rank.loading import Loaded
from shardmesh_worker.runner.executor import EagerExecutor
from shardmesh_worker.speculation import device_proposers
from shardmesh_worker.speculation.device_speculation import DeviceSpeculation
from shardmesh_worker.speculation.device_verifier import BATCH_SIZES, DeviceVerifier
from shardmesh_worker.speculation.draft_model import DraftModel
from shardmesh_worker.speculation.mtp import MtpDrafts
from shardmesh_worker.speculation.ngram import ngram_drafts
from shardmesh_worker.speculation.proposer import CHEAP_ROWS, Proposer


class SpeculationSetup:
    def __init__(self, settings: RankSettings, stage: Stage, layout: KvLayout) -> None:
        self._most, self._is_mtp = settings.draft_tokens, settings.mtp
        self._stage, self._layout, self._limits = stage, layout, StepLimits.of(settings)
        self.state_slots = CHEAP_ROWS if self._most else 0  # after the scheduler's

    def on_the_host(self, loaded: Loaded, size: CacheSize) -> Proposer | None:
        if not self._most:
            return None
        if not loaded.draft:
            return Proposer(ngram_drafts, self._most, self._slots(size))
        draft = EagerExecutor(loaded.draft, self._stage, self._limits, self._layout, size.blocks)
        drafts = MtpDrafts(draft) if self._is_mtp else DraftModel(draft)
        return Proposer(drafts, self._most, self._slots(size))

    def on_the_device(
        self, loaded: Loaded, size: CacheSize, served: EagerExecutor
    ) -> DeviceSpeculation | None:
        if not self._most:
            return None
        proposer: device_proposers.DeviceProposer
        count = min(max(BATCH_SIZES), self._limits.spans)
        if loaded.draft:  # its sampler needs rows only for a speculative pass
            limits = self._limits._replace(sequences=min(count, self._limits.tokens))
            draft = EagerExecutor(loaded.draft, self._stage, limits, self._layout, size.blocks)
            if self._is_mtp:
                proposer = device_proposers.DeviceMtp(draft, served)
            else:
                proposer = device_proposers.DeviceDraftModel(draft)
        else:
            device = served.backend.device
            proposer = device_proposers.DeviceNgrams(count, self._limits, self._most, device)
        proposer.warm_up()
        verifier = DeviceVerifier(served, proposer, self._most, self._slots(size))
        return DeviceSpeculation(verifier, self._most)

    def _slots(self, size: CacheSize) -> range:
        return range(size.state_slots, size.state_slots + self.state_slots)
