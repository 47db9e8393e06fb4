{{- if .Values.disruptionBudgets.enabled }}
{{- $components := list "router" "worker" }}
{{- if eq .Values.worker.kind "StatefulSet" }}
{{- $components = append $components "scheduler" }}
{{- end }}
{{- range $components }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "shardmesh.metadata" (list (printf "-%s" .) $ .) | nindent 2 }}
spec:
  maxUnavailable: 1
  # A mesh that is down must not hold up the draining of a node.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "shardmesh.selector" (list $ .) | nindent 6 }}
{{- end }}
{{- end }}
