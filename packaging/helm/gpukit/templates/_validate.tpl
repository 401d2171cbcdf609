{{/* Refuses values that no node could serve, where the schema has no way to say so. */}}
{{- define "gpukit.validate" -}}
{{- range $way := list "timeSlicing" "mps" -}}
  {{- include "gpukit.validateSharing" (list "config" $way $.Values.config) -}}
  {{- range $name, $config := $.Values.configs -}}
    {{- include "gpukit.validateSharing" (list (print "configs." $name) $way $config) -}}
  {{- end -}}
{{- end -}}
{{- $api := include "gpukit.api" . | fromYaml -}}
{{- if dig "mig" "enabled" false .Values.AsMap -}}
  {{- if not $api -}}
    {{- fail "mig.enabled follows a node's label, which the agent cannot read without the API. To fix: set api.enabled=true, and on Kubernetes 1.29 api.admissionPolicy=false" -}}
  {{- end -}}
  {{- $offersMig := include "gpukit.dra" . -}}
  {{- range append (.Values.configs | default dict | values) .Values.config -}}
    {{- if ne (dig "flags" "migStrategy" "none" .) "none" }}{{ $offersMig = true }}{{ end -}}
  {{- end -}}
  {{- if not $offersMig -}}
    {{- fail "mig.enabled makes MIG devices, and the migStrategy none offers none of them. To fix: set config.flags.migStrategy to mixed or single" -}}
  {{- end -}}
{{- end -}}
{{- if and .Values.configs (not $api) -}}
  {{- fail "configs are chosen by a node's label, which the agent cannot read without the API. To fix: set api.enabled=true, and on Kubernetes 1.29 api.admissionPolicy=false" -}}
{{- end -}}
{{- range $key, $feature := dict "dynamicMig" "dynamic MIG" "vfio" "VFIO passthrough" "computeDomains" "ComputeDomains" -}}
  {{- if get ($.Values.dra | default dict) $key -}}
    {{- fail (printf "gpukit does not support %s. To fix: remove dra.%s, or use NVIDIA's DRA driver on the nodes that need it" $feature $key) -}}
  {{- end -}}
{{- end -}}
{{- if and (include "gpukit.dra" .) (not (and $api (include "gpukit.clusterHasDra" .))) -}}
  {{- fail "DRA needs Kubernetes 1.34 or later, and api.enabled=true. To fix: provide both, or set dra.enabled=false" -}}
{{- end -}}
{{- if has $api.fatalCondition (append (include "gpukit.kubeletConditions" . | fromJsonArray) "GPUHealthy") -}}
  {{- fail (printf "api.fatalCondition is %s, which is in use. To fix: give a type of its own, such as AcceleratedHardwareReady" $api.fatalCondition) -}}
{{- end -}}
{{- range $key := list "quietPeriod" "probeInterval" -}}
  {{- with get $.Values.health $key -}}
    {{- $start := toDate "2006" "2000" -}}
    {{- $length := ((mustDateModify . $start).Sub $start).Milliseconds -}}
    {{- if or (lt $length 100) (gt $length 86400000) -}}
      {{- fail (printf "health.%s is %s. To fix: give a period from 100ms to 24h" $key .) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- end }}

{{- define "gpukit.validateSharing" -}}
{{- $where := print (first .) ".sharing." (index . 1) ".resources" -}}
{{- $sharing := dig "sharing" (index . 1) dict (last .) -}}
{{- $covered := dict -}}
{{- $totals := dict -}}
{{- range $sharing.resources -}}
  {{- $name := trimPrefix "nvidia.com/" .name -}}
  {{- $offered := .rename | default ($sharing.renameByDefault | default false | ternary (print $name ".shared") $name) | trimPrefix "nvidia.com/" -}}
  {{- if and $sharing.limitMemory (hasPrefix "mig-" $name) -}}
    {{- fail (printf "%s: the driver cannot limit the memory of a MIG device. To fix: remove limitMemory, or share nvidia.com/%s by MPS" $where $name) -}}
  {{- end -}}
  {{- if gt (len $offered) 52 -}}
    {{- fail (printf "%s: nvidia.com/%s is longer than 63 characters. To fix: give a shorter rename" $where $offered) -}}
  {{- end -}}

  {{- /* A count covers the first indices. How many devices a node has is not known here, so only a list counts for more than one. */ -}}
  {{- $ids := list "all" -}}
  {{- $fewest := 1 -}}
  {{- if kindIs "slice" .devices -}}
    {{- $ids = .devices | toStrings | uniq -}}
    {{- $fewest = len $ids -}}
  {{- else if and .devices (not (kindIs "string" .devices)) -}}
    {{- $ids = until (int .devices) | toStrings -}}
  {{- end -}}

  {{- $earlier := get $covered $name | default list -}}
  {{- range $ids -}}
    {{- if or (has . $earlier) (has "all" $earlier) (and $earlier (eq . "all")) -}}
      {{- fail (printf "%s: two items cover the same device of nvidia.com/%s. To fix: give each item its own list of devices" $where $name) -}}
    {{- end -}}
  {{- end -}}
  {{- $_ := set $covered $name (concat $earlier $ids) -}}

  {{- $total := add (get $totals $offered | default 0) (mul $fewest .replicas) -}}
  {{- if gt $total 50000 -}}
    {{- fail (printf "%s: nvidia.com/%s would have at least %d replicas, and the kubelet can take 50000. To fix: lower replicas" $where $offered $total) -}}
  {{- end -}}
  {{- $_ = set $totals $offered $total -}}
{{- end -}}
{{- end }}
