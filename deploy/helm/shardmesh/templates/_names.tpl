{{/* Short enough for the suffixes that this chart and a StatefulSet's controller add. */}}
{{- define "shardmesh.name" -}}
{{- $name := ternary .Release.Name (printf "%s-shardmesh" .Release.Name) (contains "shardmesh" .Release.Name) | replace "." "-" }}
{{- if gt (len $name) 36 }}
{{- $name = printf "%s-%s" ($name | trunc 29 | trimSuffix "-") (sha256sum $name | trunc 6) }}
{{- end }}
{{- ternary $name (printf "s%s" $name) (regexMatch "^[a-z]" $name) }}
{{- end }}

{{/* Takes a list: the root, then optionally a component, then optionally a cell's number. */}}
{{- define "shardmesh.selector" -}}
app.kubernetes.io/name: shardmesh
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
{{- if gt (len .) 1 }}
app.kubernetes.io/component: {{ index . 1 }}
{{- end }}
{{- if gt (len .) 2 }}
shardmesh/cell: {{ index . 2 | quote }}
{{- end }}
{{- end }}

{{/* Takes a list: the name's suffix, then what shardmesh.selector takes. */}}
{{- define "shardmesh.metadata" -}}
{{- $root := index . 1 -}}
name: {{ include "shardmesh.name" $root }}{{ first . }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "shardmesh.selector" (rest .) | nindent 2 }}
  app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ $root.Release.Service }}
  helm.sh/chart: {{ $root.Chart.Name }}-{{ $root.Chart.Version }}
{{- end }}
