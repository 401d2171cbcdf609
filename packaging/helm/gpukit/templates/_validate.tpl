{{/* Refuses values that no node could serve, where the schema has no way to say so. */}}
{{- define "gpukit.validate" -}}
{{- include "gpukit.validateSharing" (dig "sharing" "timeSlicing" dict .Values.config) -}}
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
{{- $where := "config.sharing.timeSlicing.resources" -}}
{{- $covered := dict -}}
{{- $totals := dict -}}
{{- range .resources -}}
  {{- $name := trimPrefix "nvidia.com/" .name -}}
  {{- $offered := .rename | default ($.renameByDefault | default false | ternary (print $name ".shared") $name) | trimPrefix "nvidia.com/" -}}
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
