{{- if (.Values.networkPolicy).enabled }}
{{- $values := .Values.networkPolicy }}
{{- $isExposed := or (.Values.ingress).enabled (ne .Values.controller.service.type "ClusterIP") }}
{{- if and $isExposed (not $values.apiFrom) }}
{{- fail "networkPolicy.apiFrom is empty, which would block the clients of ingress.enabled or controller.service.type: list their sources" }}
{{- end }}
{{- if and .Values.monitoring.serviceMonitor (not $values.metricsFrom) }}
{{- fail "networkPolicy.metricsFrom is empty, which would block the scrapes of monitoring.serviceMonitor: list Prometheus's pods" }}
{{- end }}
{{- /* The controller is its own client, because the CLI in its pod connects through the Service. */}}
{{- $clients := list }}
{{- range list "controller" "worker" }}
{{- $clients = append $clients (dict "podSelector" (dict "matchLabels" (include "fleetcap.selector" (list $ .) | fromYaml))) }}
{{- end }}
{{- $isDeployed := dict "controller" true "worker" .Values.worker.enabled "redis" (not .Values.redis.urlSecret) }}
{{- range $component := list "controller" "worker" "redis" }}
{{- if get $isDeployed $component }}
{{- $this := list $ $component }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "fleetcap.metadata" $this | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "fleetcap.selector" $this | nindent 6 }}
  {{- if eq $component "redis" }}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{port: 6379}]
      from: {{ concat $clients ($values.redisFrom | default list) | toJson }}
  {{- else }}
  policyTypes: [Ingress{{ if $values.egress }}, Egress{{ end }}]
  ingress:
    {{- if eq $component "controller" }}
    - ports: [{port: 7400}]
      from: {{ concat $clients ($values.apiFrom | default list) | toJson }}
    {{- end }}
    {{- /* A rule with an empty `from` would allow every source. */}}
    {{- with $values.metricsFrom }}
    - ports: [{port: {{ eq $component "controller" | ternary 7401 7402 }}}]
      from: {{ toJson . }}
    {{- end }}
  {{- with $values.egress }}
  egress:
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    {{- range $server, $port := dict "controller" 7400 "redis" 6379 }}
    - ports: [{port: {{ $port }}}]
      to: [{podSelector: {matchLabels: {{ include "fleetcap.selector" (list $ $server) | fromYaml | toJson }}}}]
    {{- end }}
    {{- range . }}
    - {{ toJson . }}
    {{- end }}
  {{- end }}
  {{- end }}
{{- end }}
{{- end }}
{{- end }}
