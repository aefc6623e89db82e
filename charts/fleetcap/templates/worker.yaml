{{- if .Values.worker.enabled }}
{{- $name := include "fleetcap.name" . }}
{{- $this := list . "worker" }}
{{- $values := .Values.worker }}
{{ include "fleetcap.serviceAccount" $this }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "fleetcap.metadata" $this | nindent 2 }}
data:
  worker.toml: {{ include "fleetcap.workerSettings" . | quote }}
---
# Workers read recipes as they need them, so a change here restarts no pod and ends no capture.
apiVersion: v1
kind: ConfigMap
metadata: {{- include "fleetcap.metadata" (list . "recipes") | nindent 2 }}
{{- with $values.recipes }}
data:
  {{- range $recipe, $text := . }}
  {{ printf "%s.toml" $recipe | quote }}: {{ quote $text }}
  {{- end }}
{{- end }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "fleetcap.metadata" $this | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "fleetcap.selector" $this | nindent 6 }}
  updateStrategy:
    # Two pods on one node would want the same journal.
    rollingUpdate: {maxSurge: 0, maxUnavailable: {{ toJson $values.maxUnavailable }}}
  template:
    metadata:
      {{- $checksum := include "fleetcap.workerSettings" . | sha256sum }}
      {{- include "fleetcap.podMetadata" (list . "worker" (include "fleetcap.labels" $this) (dict "checksum/settings" $checksum)) | nindent 6 }}
    spec:
      {{- include "fleetcap.pod" $this | nindent 6 }}
      hostPID: true
      automountServiceAccountToken: false
      securityContext: {{ $values.podSecurityContext | default dict | toJson }}
      terminationGracePeriodSeconds: {{ $values.terminationGracePeriodSeconds }}
      containers:
        - name: worker
          {{- include "fleetcap.image" . | nindent 10 }}
          args: [supervise-worker, --config, /etc/fleetcap/worker.toml]
          securityContext: {{ toJson $values.securityContext }}
          envFrom: {{ toJson $values.envFrom }}
          env:
            - name: FLEETCAP_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            {{- range $values.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: metrics, containerPort: 7402}
          # There is no liveness probe: on a node that is overloaded, it would end the very capture
          # that is meant to say why.
          readinessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
          resources: {{ toJson $values.resources }}
          volumeMounts:
            - {name: data, mountPath: /var/lib/fleetcap}
            - {name: settings, mountPath: /etc/fleetcap, readOnly: true}
            - {name: recipes, mountPath: /etc/fleetcap-recipes, readOnly: true}
            - {name: join, mountPath: /etc/fleetcap-join, readOnly: true}
            {{- range $values.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - {name: data, hostPath: {path: {{ quote $values.hostPath }}, type: DirectoryOrCreate}}
        - {name: settings, configMap: {name: {{ $name }}-worker}}
        - {name: recipes, configMap: {name: {{ $name }}-recipes}}
        - name: join
          secret:
            secretName: {{ $values.joinSecret | default (printf "%s-join" $name) | quote }}
            defaultMode: 0400
            items: [{key: join.token, path: join.token}]
        {{- range $values.volumes }}
        - {{ toJson . }}
        {{- end }}
{{- end }}
