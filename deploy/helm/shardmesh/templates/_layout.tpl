{{/* The arithmetic of ranks and pods, as YAML. Values that do not fit together are refused here. */}}
{{- define "shardmesh.layout" -}}
{{- $engine := .Values.engine }}
{{- $group := mul (get $engine "tensor-parallel-size" | default 1) (get $engine "pipeline-parallel-size" | default 1) }}
{{- $groups := get $engine "data-parallel-size" | default 1 | int }}
{{- $ranks := .Values.worker.ranks | default $group | int }}
{{- $cell := mul $group $groups }}
{{- if or (mod $cell $ranks) (and (mod $group $ranks) (mod $ranks $group)) }}
{{- fail (printf "worker.ranks is %d, but a cell has %d group(s) of %d rank(s). Choose a number that divides a group, or a number of whole groups that divides the cell." $ranks $groups $group) }}
{{- end }}
{{- $pods := div $cell $ranks }}
{{- $isSet := eq .Values.worker.kind "LeaderWorkerSet" }}
{{- if and .Values.worker.exclusiveTopology (not $isSet) }}
{{- fail "worker.exclusiveTopology needs worker.kind=LeaderWorkerSet." }}
{{- end }}
{{- if and (eq .Values.worker.device "cpu") (hasKey (.Values.worker.resources.limits | default dict) .Values.worker.gpuResource) }}
{{- fail "worker.resources asks for GPUs, but worker.device is cpu. Set it to cuda, and each rank gets a GPU." }}
{{- end -}}
ranks: {{ $ranks }}
pods: {{ $pods }}
groups: {{ $groups }}
{{- /* The least that autoscaling can add: this many replicas, which hold this many groups. */}}
stepReplicas: {{ ternary 1 (max 1 (div $group $ranks)) $isSet }}
stepGroups: {{ ternary $groups (max 1 (div $ranks $group)) $isSet }}
{{- end }}

{{/*
Takes a list: a value's name, its map of flags, and the flags that the chart sets itself.
Kubernetes would expand $(NAME) in an argument, unless the $ is doubled.
*/}}
{{- define "shardmesh.flags" -}}
{{- $ours := concat (index . 2) (list "config" "log-format" "mesh-tls" "mesh-token-file" "metrics-listen") }}
{{- range $flag, $value := index . 1 }}
{{- if has $flag $ours }}
{{- fail (printf "%s.%s cannot be set, because the chart sets it from other values. Leave it out." (first $) $flag) }}
{{- end }}
{{- if not (kindIs "invalid" $value) }}
- {{ printf "--%s=%s" $flag (ternary $value (toJson $value) (kindIs "string" $value)) | replace "$" "$$" | toJson }}
{{- end }}
{{- end }}
{{- end }}
