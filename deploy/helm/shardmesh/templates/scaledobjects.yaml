{{- with .Values.autoscaling }}
{{- if .enabled }}
{{- if not (and .prometheus $.Values.serviceMonitor.enabled) }}
{{- fail "Autoscaling reads the queue from Prometheus. Set autoscaling.prometheus to its URL, and serviceMonitor.enabled to true." }}
{{- end }}
{{- $scaling := . }}
{{- $name := include "shardmesh.name" $ }}
{{- $layout := include "shardmesh.layout" $ | fromYaml }}
{{- $cells := int $.Values.cells }}
{{- if lt (int .maxGroups) (int (mul $cells $layout.groups)) }}
{{- fail (printf "autoscaling.maxGroups is below the %d groups that cells and data-parallel-size ask for. Raise it." (mul $cells $layout.groups)) }}
{{- end }}
{{- $isSet := eq $.Values.worker.kind "LeaderWorkerSet" }}
{{- $targets := ternary 1 $cells $isSet }}
{{- range $cell := until $targets }}
{{- $workers := ternary "-cell" (printf "-worker-%d" $cell) $isSet }}
{{- $schedulers := ternary "-schedulers" (printf "-scheduler-%d" $cell) $isSet }}
{{- $series := printf "{namespace=%q,service=%q}" $.Release.Namespace (print $name $schedulers) }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "shardmesh.metadata" (list $workers $ "worker") | nindent 2 }}
spec:
  scaleTargetRef:
    apiVersion: {{ ternary "leaderworkerset.x-k8s.io/v1" "apps/v1" $isSet }}
    kind: {{ $.Values.worker.kind }}
    name: {{ $name }}{{ $workers }}
  minReplicaCount: {{ ternary $cells (int $layout.pods) $isSet }}
  maxReplicaCount: {{ mul $layout.stepReplicas (div $scaling.maxGroups (mul $targets $layout.stepGroups)) }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        # In whole groups, since the pods of half a group would serve nothing.
        scaleUp:
          stabilizationWindowSeconds: 30
          policies: [{type: Pods, value: {{ mul 4 $layout.stepReplicas }}, periodSeconds: 60}]
        scaleDown:
          stabilizationWindowSeconds: {{ int $scaling.scaleDownSeconds }}
          policies: [{type: Pods, value: {{ int $layout.stepReplicas }}, periodSeconds: 60}]
  triggers:
    # The query gives the number of replicas. Running requests count too: an empty queue may only
    # mean that there are just enough groups.
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ quote $scaling.prometheus }}
        query: >-
          ceil(sum(shardmesh_requests_waiting{{ $series }} + shardmesh_requests_running{{ $series }})
          / {{ mul $scaling.requestsPerGroup $layout.stepGroups }}) * {{ int $layout.stepReplicas }}
        threshold: "1"
        # A scheduler that cannot be scraped is not an idle one.
        ignoreNullValues: "false"
{{- end }}
{{- end }}
{{- end }}
