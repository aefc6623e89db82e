{{- $metadata := include "fleetcap.metadata" (list . "metrics") | fromYaml }}
{{- $metadata = merge $metadata (dict "labels" .Values.monitoring.labels) }}
{{- if .Values.monitoring.serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{- toYaml $metadata | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "fleetcap.selector" (list . "metrics") | nindent 6 }}
  endpoints:
    - port: metrics
{{- end }}
{{- if .Values.monitoring.prometheusRule }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- toYaml $metadata | nindent 2 }}
spec: {{- .Files.Get "files/alerts.yml" | nindent 2 }}
{{- end }}
