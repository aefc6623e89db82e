{{- if not .Values.redis.urlSecret }}
{{- $this := list . "redis" }}
{{- $values := .Values.redis }}
{{- if not $values.passwordSecret }}
{{- $earlier := lookup "v1" "Secret" .Release.Namespace (printf "%s-redis" (include "fleetcap.name" .)) }}
apiVersion: v1
kind: Secret
metadata: {{- include "fleetcap.metadata" $this | nindent 2 }}
data:
  password: {{ dig "data" "password" (randAlphaNum 32 | b64enc) $earlier | quote }}
---
{{- end }}
{{ include "fleetcap.serviceAccount" $this }}
apiVersion: v1
kind: Service
metadata: {{- include "fleetcap.metadata" $this | nindent 2 }}
spec:
  selector: {{- include "fleetcap.selector" $this | nindent 4 }}
  ports:
    - {name: redis, port: 6379, targetPort: redis}
---
# Redis is only the queue, so it has no volume.
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "fleetcap.metadata" $this | nindent 2 }}
spec:
  # Two at once would each have some of the hosts.
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "fleetcap.selector" $this | nindent 6 }}
  template:
    metadata:
      {{- include "fleetcap.podMetadata" (list . "redis" (include "fleetcap.selector" $this) dict) | nindent 6 }}
    spec:
      {{- include "fleetcap.pod" $this | nindent 6 }}
      automountServiceAccountToken: false
      securityContext: {{ $values.podSecurityContext | default dict | toJson }}
      containers:
        - name: redis
          image: {{ quote $values.image }}
          # Settings come through its input, which keeps the password out of the process list.
          command:
            - sh
            - -c
            - |
              exec redis-server - <<END
              requirepass "$REDIS_PASSWORD"
              save ""
              maxclients {{ int $values.maxClients }}
              maxmemory {{ $values.maxMemory }}
              END
          securityContext: {{ include "fleetcap.securityContext" $values }}
          env: {{- include "fleetcap.redisPassword" . | nindent 12 }}
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: redis}
            periodSeconds: 2
          resources: {{ toJson $values.resources }}
{{- end }}
