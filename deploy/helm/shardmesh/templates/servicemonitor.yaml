{{- if .Values.serviceMonitor.enabled }}
{{- $metadata := include "shardmesh.metadata" (list "" .) | fromYaml }}
{{- $_ := merge $metadata.labels .Values.serviceMonitor.labels }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- toYaml $metadata | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "shardmesh.selector" (list .) | nindent 6 }}
  endpoints:
    {{- range list "http" "cell-metrics" "worker-metrics" }}
    - port: {{ . }}
      interval: {{ $.Values.serviceMonitor.interval }}
      # One job for the release, by which the dashboard tells it from others.
      relabelings:
        - action: replace
          targetLabel: job
          replacement: {{ $.Release.Namespace }}/{{ $metadata.name }}
    {{- end }}
{{- end }}
