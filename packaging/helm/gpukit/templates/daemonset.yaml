apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "gpukit.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "gpukit.selector" . | nindent 6 }}
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      # Two agents on a node would take the kubelet's sockets from each other.
      maxSurge: 0
      maxUnavailable: {{ .Values.maxUnavailable }}
  template:
    metadata:
      labels:
        {{- merge (include "gpukit.selector" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      # The agent never talks to the API server.
      automountServiceAccountToken: false
      enableServiceLinks: false
      {{- if .Values.metrics.enabled }}
      # NVML shows the processes on a GPU only to a caller in their PID namespace.
      hostPID: true
      {{- end }}
      {{- range $key := list "priorityClassName" "imagePullSecrets" "nodeSelector" "affinity" "tolerations" }}
      {{- with get $.Values $key }}
      {{- dict $key . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      containers:
        - name: agent
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [gpukit, agent]
          args:
            - --device-plugin-config=/config/device-plugin.yaml
            - {{ printf "--install-hook=%s/nvidia-cdi-hook" (clean .Values.hookFolder) | quote }}
            {{- with .Values.criSocket }}
            - {{ printf "--cri-socket=%s" . | quote }}
            {{- end }}
            {{- if .Values.nri.enabled }}
            - --nri
            - --nri-allowed-namespaces={{ join "," .Values.nri.namespaces }}
            {{- with .Values.nri.socket }}
            - {{ printf "--nri-socket=%s" . | quote }}
            {{- end }}
            {{- end }}
            {{- with .Values.health.quietPeriod }}
            - --health-quiet-period={{ . }}
            {{- end }}
            {{- with .Values.health.probeInterval }}
            - --health-probe-interval={{ . }}
            {{- end }}
            {{- if .Values.metrics.enabled }}
            - --metrics-address={{ .Values.metrics.address }}:{{ .Values.metrics.port }}
          ports:
            - {name: metrics, containerPort: {{ .Values.metrics.port }}}
            {{- end }}
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: NVIDIA_CTK_CONFIG_FILE_PATH, value: /config/driver.toml}
            {{- with .Values.health.ignoredXids }}
            - {name: DP_DISABLE_HEALTHCHECKS, value: {{ join "," . | quote }}}
            {{- end }}
          # A command's output lands in the pod's events, so `kubectl describe` says why it is not
          # ready. Neither probe fails for a faulty GPU.
          readinessProbe:
            exec:
              command: [gpukit, raw, --uri, /readyz]
            periodSeconds: 10
            timeoutSeconds: 5
          livenessProbe:
            exec:
              command: [gpukit, raw, --uri, /healthz]
            periodSeconds: 30
            timeoutSeconds: 10
            failureThreshold: 4
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            # NVML opens the GPUs' device nodes, and Kubernetes has no narrower way to allow that
            # before a device plugin runs.
            privileged: true
            readOnlyRootFilesystem: true
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            # Mount propagation makes a driver container's root visible if it is mounted later.
            - {name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
            - {name: device-plugins, mountPath: /var/lib/kubelet/device-plugins}
            - {name: cdi, mountPath: /var/run/cdi}
            - {name: hook, mountPath: {{ clean .Values.hookFolder | quote }}}
            - {name: health, mountPath: /var/lib/gpukit/health}
            - {name: config, mountPath: /config, readOnly: true}
            - {name: run, mountPath: /run/gpukit}
      volumes:
        - name: host
          hostPath: {path: /, type: Directory}
        - name: device-plugins
          hostPath: {path: /var/lib/kubelet/device-plugins, type: Directory}
        - name: cdi
          hostPath: {path: /var/run/cdi, type: DirectoryOrCreate}
        - name: hook
          hostPath: {path: {{ clean .Values.hookFolder | quote }}, type: DirectoryOrCreate}
        - name: health
          hostPath: {path: /var/lib/gpukit/health, type: DirectoryOrCreate}
        - name: config
          configMap: {name: {{ include "gpukit.name" . | quote }}}
        - name: run
          emptyDir: {medium: Memory, sizeLimit: 16Mi}
