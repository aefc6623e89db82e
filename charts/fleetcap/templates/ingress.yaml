{{- if (.Values.ingress).enabled }}
{{- $values := .Values.ingress }}
{{- $service := printf "%s-controller" (include "fleetcap.name" .) }}
{{- $publicUrl := .Values.controller.settings.public_url | default .Values.controller.publicUrl }}
{{- $usesBuiltInCa := not (or .Values.controller.tlsSecret .Values.controller.settings.tls) }}
{{- if not $values.hosts }}
{{- fail "ingress.enabled is true, but ingress.hosts is empty: set ingress.hosts[0].host" }}
{{- end }}
{{- range $values.hosts }}
{{- if and $usesBuiltInCa (not $values.passthrough) (eq .host (urlParse $publicUrl).hostname) }}
{{- fail (printf "controller.publicUrl is %s, but workers pin the built-in CA and would reject the Ingress's certificate: set ingress.passthrough or controller.tlsSecret, or unset controller.publicUrl" $publicUrl) }}
{{- end }}
{{- end }}
{{- $nginxSettings := ternary (dict "ssl-passthrough" "true") (dict
  "backend-protocol" "HTTPS"
  "proxy-body-size" "0"
  "proxy-buffering" "off"
  "proxy-request-buffering" "off"
  "proxy-read-timeout" "300"
  "proxy-send-timeout" "300") ($values.passthrough | default false) }}
{{- $annotations := deepCopy ($values.annotations | default dict) }}
{{- range $key, $value := $nginxSettings }}
{{- $annotations = merge $annotations (dict (print "nginx.ingress.kubernetes.io/" $key) $value) }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "fleetcap.metadata" (list . "controller") | nindent 2 }}
  annotations: {{- toYaml $annotations | nindent 4 }}
spec:
  {{- with $values.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with $values.tls }}
  tls: {{ toJson . }}
  {{- end }}
  rules:
    {{- range $values.hosts }}
    - host: {{ quote .host }}
      http:
        paths:
          {{- range .paths | default (list (dict "path" "/")) }}
          - path: {{ quote .path }}
            pathType: {{ .pathType | default "Prefix" }}
            backend: {service: {name: {{ $service }}, port: {name: https}}}
          {{- end }}
    {{- end }}
{{- end }}
