{{- $api := include "gpukit.api" . | fromYaml -}}
{{- $isAgent := printf "request.userInfo.username == %q" (printf "system:serviceaccount:%s:%s" .Release.Namespace (include "gpukit.name" .)) -}}
{{- /* The API server takes this from the token, which is bound to the agent's pod. */ -}}
{{- $ownNode := "request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')" -}}
{{- if $api.admissionPolicy -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "gpukit.clusterMetadata" . | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes, nodes/status]}
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [events]}
  matchConditions:
    - {name: agent, expression: {{ quote $isAgent }}}
  variables:
    - {name: node, expression: {{ quote $ownNode }}}
    - name: isEvent
      expression: request.kind.kind == 'Event'
    - name: new
      expression: dyn(object)
    - name: old
      expression: dyn(oldObject)
    {{- range $side := list "old" "new" }}
    - name: {{ $side }}Labels
      expression: variables.{{ $side }}.metadata.?labels.orValue({})
    - name: {{ $side }}Annotations
      expression: variables.{{ $side }}.metadata.?annotations.orValue({})
    - name: {{ $side }}Taints
      expression: variables.{{ $side }}.?spec.?taints.orValue([])
    - name: {{ $side }}Conditions
      expression: variables.{{ $side }}.?status.?conditions.orValue([])
    {{- end }}
  validations:
    - message: gpukit's agent may change only its own Node
      reason: Forbidden
      expression: variables.isEvent || variables.new.metadata.name == variables.node
    - message: gpukit's agent may create events only in the name of its own Node
      reason: Forbidden
      expression: >-
        !variables.isEvent || variables.node != '' &&
        variables.new.?reportingInstance.orValue('') == variables.node &&
        variables.new.?source.?host.orValue('') == variables.node &&
        variables.new.?source.?component.orValue('') == 'gpukit' &&
        (variables.new.involvedObject.kind == 'Pod' ||
         variables.new.involvedObject.kind == 'Node' && variables.new.involvedObject.name == variables.node)
    - message: gpukit's agent may change only the labels that describe GPUs, and its own annotation
      reason: Forbidden
      expression: >-
        variables.isEvent ||
        [variables.oldLabels, variables.newLabels].all(labels, labels.all(name,
          variables.oldLabels[?name] == variables.newLabels[?name] ||
          {{- if dig "mig" "enabled" false .Values.AsMap }}
          name.matches('^nvidia[.]com/gpu[.]deploy[.](dcgm|dcgm-exporter|nvsm)$') &&
          [variables.oldLabels, variables.newLabels].all(side, side[?name].orValue('') in ['true', 'paused-for-mig-change']) ||
          {{- end }}
          name.matches('^nvidia[.]com/(cuda[.]|gfd[.]|v?gpu[.]|mig-|(mig|mps)[.]capable$|mig[.](strategy|config[.]state)$)') &&
          !name.matches('^nvidia[.]com/v?gpu[.](deploy[.]|workload[.]|config)') && name != 'nvidia.com/gpu.present')) &&
        [variables.oldAnnotations, variables.newAnnotations].all(annotations, annotations.all(name,
          variables.oldAnnotations[?name] == variables.newAnnotations[?name] || name == 'gpukit/release'))
    - message: gpukit's agent may change only its own taint
      reason: Forbidden
      expression: >-
        variables.isEvent ||
        variables.oldTaints.all(taint, taint in variables.newTaints || taint.key == 'nvidia.com/gpu.unhealthy') &&
        variables.newTaints.all(taint, taint in variables.oldTaints
        {{- if $api.fatalTaint }} || taint.key == 'nvidia.com/gpu.unhealthy' && taint.effect == 'NoSchedule'{{ end }})
    # It may remove other types, since its own may have had another name.
    - message: gpukit's agent may change only its own conditions
      reason: Forbidden
      expression: >-
        variables.isEvent ||
        variables.oldConditions.all(it, it in variables.newConditions || !(it.type in {{ include "gpukit.kubeletConditions" . }})) &&
        variables.newConditions.all(it, it in variables.oldConditions || it.type in {{ list "GPUHealthy" $api.fatalCondition | compact | toJson }})
    - message: gpukit's agent may change nothing else on its Node
      reason: Forbidden
      expression: >-
        variables.isEvent ||
        ['finalizers', 'ownerReferences'].all(field, variables.old.metadata[?field] == variables.new.metadata[?field]) &&
        ['spec', 'status'].all(part, [variables.old, variables.new].all(node, node[?part].orValue({}).all(field,
          field in ['taints', 'conditions'] || variables.old[?part][?field] == variables.new[?part][?field])))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "gpukit.clusterMetadata" . | nindent 2 }}
spec:
  policyName: {{ include "gpukit.clusterName" . | quote }}
  validationActions: [Deny]
{{- if include "gpukit.clusterHasDra" . }}
{{- $name := printf "%s.slices" (include "gpukit.clusterName" .) }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: {{ quote $name }}, labels: {{ include "gpukit.labels" . | fromYaml | toJson }}}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [resource.k8s.io], apiVersions: [v1], operations: [CREATE, UPDATE, DELETE], resources: [resourceslices]}
  matchConditions:
    - {name: agent, expression: {{ quote $isAgent }}}
  variables:
    - {name: node, expression: {{ quote $ownNode }}}
    # An update cannot change the three fields that are checked.
    - {name: spec, expression: "request.operation == 'DELETE' ? oldObject.spec : object.spec"}
  validations:
    - message: gpukit's agent may change only the slices of its own Node's GPUs
      reason: Forbidden
      expression: >-
        variables.spec.driver == 'gpu.nvidia.com' && variables.spec.?nodeName == optional.of(variables.node) &&
        variables.spec.pool.name == variables.node
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: {{ quote $name }}, labels: {{ include "gpukit.labels" . | fromYaml | toJson }}}
spec:
  policyName: {{ quote $name }}
  validationActions: [Deny]
{{- end }}
{{- end }}
