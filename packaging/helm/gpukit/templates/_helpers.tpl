{{- define "gpukit.app" -}}
{{- .Values.nameOverride | default "gpukit" -}}
{{- end }}

{{- define "gpukit.name" -}}
{{- $app := include "gpukit.app" . -}}
{{- .Values.fullnameOverride | default (contains $app .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name $app)) -}}
{{- end }}

{{/* For objects that have no namespace, since releases in two namespaces may have one name. */}}
{{- define "gpukit.clusterName" -}}
{{- printf "%s.%s" (include "gpukit.name" .) .Release.Namespace -}}
{{- end }}

{{- define "gpukit.release" -}}
{{- printf "%s/%s" .Release.Namespace .Release.Name -}}
{{- end }}

{{- define "gpukit.selector" -}}
app.kubernetes.io/name: {{ include "gpukit.app" . | quote }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "gpukit.labels" -}}
{{ include "gpukit.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Takes the root, what to add to the name, and more labels. */}}
{{- define "gpukit.metadataWith" -}}
{{- $root := index . 0 -}}
name: {{ print (include "gpukit.name" $root) (index . 1) | quote }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- merge (include "gpukit.labels" $root | fromYaml) (index . 2 | default dict) | toYaml | nindent 2 }}
{{- end }}

{{- define "gpukit.metadata" -}}
{{- include "gpukit.metadataWith" (list . "" dict) -}}
{{- end }}

{{- define "gpukit.clusterMetadata" -}}
name: {{ include "gpukit.clusterName" . | quote }}
labels:
  {{- include "gpukit.labels" . | nindent 2 }}
{{- end }}

{{- define "gpukit.image" -}}
{{- with .Values.image -}}
image: {{ (.digest | empty | ternary (printf "%s:%s" .repository (.tag | default $.Chart.AppVersion)) (print .repository "@" .digest)) | quote }}
imagePullPolicy: {{ .pullPolicy }}
{{- end -}}
{{- end }}

{{/*
The section `api`, or nothing if the agent does not use the API. `helm upgrade --reuse-values` leaves
out the values that a newer chart adds, so templates have defaults for them too.
*/}}
{{- define "gpukit.api" -}}
{{- $api := dict "enabled" true "labels" true "condition" true "events" true "admissionPolicy" true "cleanup" true -}}
{{- range $key, $value := .Values.api }}{{ $_ := set $api $key $value }}{{ end -}}
{{- if and $api.enabled (or (not $api.admissionPolicy) (semverCompare ">=1.30.0-0" .Capabilities.KubeVersion.Version)) -}}
{{- toYaml $api -}}
{{- end -}}
{{- end }}

{{/* Takes the root and one of its configs, and gives that as the agent reads it. */}}
{{- define "gpukit.config" -}}
{{- $values := (first .).Values -}}
{{- $config := mergeOverwrite (pick $values.config "version" "flags" | deepCopy) (omit (last .) "dra") -}}
{{- $dra := pick ($values.dra | default dict) "enabled" "devices" -}}
{{- range $key, $value := (last .).dra }}{{ $_ := set $dra $key $value }}{{ end -}}
{{- if $dra.enabled }}{{ $_ := set $config "dra" $dra }}{{ end -}}
{{- toYaml $config -}}
{{- end }}

{{/* Not empty if any config switches DRA on. */}}
{{- define "gpukit.dra" -}}
{{- range append (.Values.configs | default dict | values) .Values.config -}}
{{- if (include "gpukit.config" (list $ .) | fromYaml).dra }}on{{ end -}}
{{- end -}}
{{- end }}

{{- define "gpukit.clusterHasDra" -}}
{{- if semverCompare ">=1.34.0-0" .Capabilities.KubeVersion.Version }}yes{{ end -}}
{{- end }}

{{- define "gpukit.kubeletConditions" -}}
["Ready", "MemoryPressure", "DiskPressure", "PIDPressure", "NetworkUnavailable"]
{{- end }}

{{/* Only an agent removes its taint, so one must be able to start in spite of it. */}}
{{- define "gpukit.tolerations" -}}
{{- append (.Values.tolerations | default list) (dict "key" "nvidia.com/gpu.unhealthy" "operator" "Exists") | toYaml -}}
{{- end }}
