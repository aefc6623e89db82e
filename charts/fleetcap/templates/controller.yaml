{{- $name := include "fleetcap.name" . }}
{{- $this := list . "controller" }}
{{- $values := .Values.controller }}
{{- $publishes := and .Values.worker.enabled (not .Values.worker.joinSecret) }}
{{- $onS3 := hasPrefix "s3://" ($values.settings.store_url | default "") }}
{{- if and (gt (int $values.replicas) 1) (not (and $values.databaseSecret $onS3)) }}
{{- fail "several controllers must share their record and files: set controller.databaseSecret, and controller.settings.store_url to s3://BUCKET" }}
{{- end }}
{{ include "fleetcap.serviceAccount" $this }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "fleetcap.metadata" $this | nindent 2 }}
data:
  controller.toml: {{ include "fleetcap.controllerSettings" . | quote }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "fleetcap.metadata" $this | nindent 2 }}
  annotations: {{ toJson $values.service.annotations }}
spec:
  type: {{ $values.service.type }}
  selector: {{- include "fleetcap.selector" $this | nindent 4 }}
  ports:
    - name: https
      port: 7400
      targetPort: https
      {{- with $values.service.nodePort }}
      nodePort: {{ int . }}
      {{- end }}
---
# Apart from the other, so that a load balancer does not publish the metrics.
apiVersion: v1
kind: Service
metadata: {{- include "fleetcap.metadata" (list . "metrics") | nindent 2 }}
spec:
  clusterIP: None
  selector: {{- include "fleetcap.selector" $this | nindent 4 }}
  ports:
    - {name: metrics, port: 7401, targetPort: metrics}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "fleetcap.metadata" $this | nindent 2 }}
spec:
  replicas: {{ $values.replicas }}
  serviceName: {{ $name }}-metrics
  selector:
    matchLabels: {{- include "fleetcap.selector" $this | nindent 6 }}
  template:
    metadata:
      {{- $checksum := include "fleetcap.controllerSettings" . | sha256sum }}
      {{- include "fleetcap.podMetadata" (list . "controller" (include "fleetcap.labels" $this) (dict "checksum/settings" $checksum)) | nindent 6 }}
    spec:
      {{- include "fleetcap.pod" $this | nindent 6 }}
      automountServiceAccountToken: {{ $publishes }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "fleetcap.selector" $this | nindent 14 }}
      securityContext: {{ $values.podSecurityContext | default (dict "fsGroup" 65532 "fsGroupChangePolicy" "OnRootMismatch") | toJson }}
      containers:
        - name: controller
          {{- include "fleetcap.image" . | nindent 10 }}
          args: [fleetcap, controller, --config, /etc/fleetcap/controller.toml]
          securityContext: {{ include "fleetcap.securityContext" $values }}
          envFrom: {{ toJson $values.envFrom }}
          env:
            # For the CLI, under `kubectl exec`.
            - {name: FLEETCAP_CONTEXT, value: /var/lib/fleetcap/admin.toml}
            {{- with .Values.redis.urlSecret }}
            - name: FLEETCAP_REDIS_URL
              valueFrom: {secretKeyRef: {name: {{ quote . }}, key: url}}
            {{- else }}
            {{- include "fleetcap.redisPassword" . | nindent 12 }}
            - name: FLEETCAP_REDIS_URL
              value: redis://:$(REDIS_PASSWORD)@{{ $name }}-redis.{{ .Release.Namespace }}.svc:6379
            {{- end }}
            {{- with $values.databaseSecret }}
            - name: FLEETCAP_DATABASE_URL
              valueFrom: {secretKeyRef: {name: {{ quote . }}, key: url}}
            {{- end }}
            {{- range $values.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: https, containerPort: 7400}
            - {name: metrics, containerPort: 7401}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          # Not /readyz: while Redis is down, that would take status, downloads and uploads away too.
          readinessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{ toJson $values.resources }}
          volumeMounts:
            - {name: data, mountPath: /var/lib/fleetcap}
            - {name: tmp, mountPath: /tmp}
            - {name: settings, mountPath: /etc/fleetcap, readOnly: true}
            {{- if $values.tlsSecret }}
            - {name: tls, mountPath: /etc/fleetcap-tls, readOnly: true}
            {{- end }}
            {{- if .Values.redis.caSecret }}
            - {name: redis-ca, mountPath: /etc/fleetcap-redis, readOnly: true}
            {{- end }}
            {{- range $values.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
        {{- if $publishes }}
        - name: publish-join-token
          {{- include "fleetcap.image" . | nindent 10 }}
          args: [sh, -c, {{ .Files.Get "files/publish-join-token.sh" | quote }}]
          securityContext: {{ include "fleetcap.securityContext" $values }}
          env:
            - {name: SECRET, value: {{ $name }}-join}
          resources:
            requests: {cpu: 1m, memory: 16Mi}
          volumeMounts:
            - {name: data, mountPath: /var/lib/fleetcap, readOnly: true}
        {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        - {name: settings, configMap: {name: {{ $name }}-controller}}
        {{- with $values.tlsSecret }}
        - {name: tls, secret: {secretName: {{ quote . }}, defaultMode: 0440}}
        {{- end }}
        {{- with .Values.redis.caSecret }}
        - {name: redis-ca, secret: {secretName: {{ quote . }}, items: [{key: ca.crt, path: ca.crt}]}}
        {{- end }}
        {{- range $values.volumes }}
        - {{ toJson . }}
        {{- end }}
  # Kubernetes keeps these claims when the release is uninstalled.
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $values.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ quote $values.storage.size }}}
{{- if gt (int $values.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "fleetcap.metadata" $this | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "fleetcap.selector" $this | nindent 6 }}
{{- end }}
