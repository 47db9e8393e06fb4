# Written by `make surface`. Do not edit.
diagnoses: [bad-layout, cell-unusable, collective-slow, collective-stalled, collective-wrong,
  degraded, device-busy, fingerprints-differ, gpu-unsupported, kernel-wrong, large-packets-lost,
  model-unsupported, out-of-memory, peer-unreachable, phase-stalled, port-in-use,
  rank-crashed, rank-missing, too-few-devices, unauthenticated, version-skew, weights-changed,
  weights-differ]
