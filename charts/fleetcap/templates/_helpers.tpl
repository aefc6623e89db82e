{{/*
`helm upgrade --reuse-values` keeps the previous chart's defaults, so every template must accept the
absence of a value that was added after the first release.
*/}}

{{- define "fleetcap.appName" -}}
{{ .Values.nameOverride | default "fleetcap" }}
{{- end }}

{{/* Short enough for a suffix, and for the hash that a StatefulSet adds to its pods' labels. */}}
{{- define "fleetcap.name" -}}
{{- $appName := include "fleetcap.appName" . -}}
{{- $name := ternary .Release.Name (printf "%s-%s" .Release.Name $appName) (contains $appName .Release.Name) -}}
{{- .Values.fullnameOverride | default $name | trunc 40 | trimSuffix "-" -}}
{{- end }}

{{/* These templates take (list $ COMPONENT). */}}
{{- define "fleetcap.selector" -}}
app.kubernetes.io/name: {{ include "fleetcap.appName" (first .) | quote }}
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "fleetcap.labels" -}}
{{ include "fleetcap.selector" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

{{- define "fleetcap.metadata" -}}
name: {{ include "fleetcap.name" (first .) }}-{{ last . }}
namespace: {{ (first .).Release.Namespace | quote }}
{{- $chart := (first .).Chart }}
{{- $chartLabel := dict "helm.sh/chart" (printf "%s-%s" $chart.Name $chart.Version | replace "+" "_" | trunc 63 | trimSuffix "-") }}
{{- $labels := merge (include "fleetcap.labels" . | fromYaml) $chartLabel ((first .).Values.commonLabels | default dict) }}
labels: {{- toYaml $labels | nindent 2 }}
{{- end }}

{{- define "fleetcap.serviceAccountName" -}}
{{- $account := (get (first .).Values (last .)).serviceAccount | default dict }}
{{- $ownName := printf "%s-%s" (include "fleetcap.name" (first .)) (last .) }}
{{- $account.name | default (ternary $ownName "default" (dig "create" true $account)) }}
{{- end }}

{{- define "fleetcap.serviceAccount" -}}
{{- $values := get (first .).Values (last .) }}
{{- $account := $values.serviceAccount | default dict }}
{{- if dig "create" true $account -}}
{{- $metadata := include "fleetcap.metadata" . | fromYaml }}
{{- $_ := set $metadata "name" (include "fleetcap.serviceAccountName" .) }}
{{- $_ := set $metadata "annotations" (merge dict ($account.annotations | default dict) ($values.serviceAccountAnnotations | default dict)) -}}
apiVersion: v1
kind: ServiceAccount
metadata: {{- toYaml $metadata | nindent 2 }}
---
{{- end }}
{{- end }}

{{- define "fleetcap.pod" -}}
{{- $root := (first .).Values }}
{{- $values := get $root (last .) -}}
# A Service's variables would begin with FLEETCAP_, as settings do.
enableServiceLinks: false
serviceAccountName: {{ include "fleetcap.serviceAccountName" . | quote }}
imagePullSecrets: {{ concat ($root.imagePullSecrets | default list) ($root.image.pullSecrets | default list) | uniq | default list | toJson }}
priorityClassName: {{ $values.priorityClassName | default "" | quote }}
nodeSelector: {{ toJson $values.nodeSelector }}
tolerations: {{ toJson $values.tolerations }}
affinity: {{ toJson $values.affinity }}
{{- end }}

{{/*
Takes (list $ COMPONENT LABELS ANNOTATIONS). The chart's LABELS (as YAML) and ANNOTATIONS take
precedence over the component's values, and those over the top-level values.
*/}}
{{- define "fleetcap.podMetadata" -}}
{{- $root := (first .).Values }}
{{- $values := get $root (index . 1) -}}
labels: {{ merge (index . 2 | fromYaml) ($values.podLabels | default dict) ($root.podLabels | default dict) ($root.commonLabels | default dict) | toJson }}
annotations: {{ merge (index . 3) ($values.podAnnotations | default dict) ($root.podAnnotations | default dict) | toJson }}
{{- end }}

{{- define "fleetcap.image" -}}
{{- $tag := printf ":%s" (.Values.image.tag | default .Chart.AppVersion) -}}
image: {{ print .Values.image.repository (empty .Values.image.digest | ternary $tag (print "@" .Values.image.digest)) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* Takes a component's values. Returns its securityContext, by default the restricted one. */}}
{{- define "fleetcap.securityContext" -}}
{{ .securityContext | default (include "fleetcap.restricted" . | fromYaml) | toJson }}
{{- end }}

{{- define "fleetcap.restricted" -}}
runAsNonRoot: true
runAsUser: 65532
runAsGroup: 65532
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "fleetcap.redisPassword" -}}
- name: REDIS_PASSWORD
  valueFrom:
    secretKeyRef:
      name: {{ .Values.redis.passwordSecret | default (printf "%s-redis" (include "fleetcap.name" .)) }}
      key: password
{{- end }}

{{/* Helm reads every number in a values file as a float, and would write 100 as 100.0. */}}
{{- define "fleetcap.toml" -}}
{{ regexReplaceAll "(?m)( = -?[0-9]+)\\.0$" (toToml .) "${1}" }}
{{- end }}

{{- define "fleetcap.controllerSettings" -}}
{{- $service := printf "https://%s-controller.%s.svc:7400" (include "fleetcap.name" .) .Release.Namespace }}
{{- $own := dict "listen" "0.0.0.0:7400" "metrics_listen" "0.0.0.0:7401" "public_url" (.Values.controller.publicUrl | default $service) }}
{{- if .Values.controller.tlsSecret }}
{{- $_ := set $own "tls" (dict "cert_file" "/etc/fleetcap-tls/tls.crt" "key_file" "/etc/fleetcap-tls/tls.key") }}
{{- end }}
{{- if .Values.redis.caSecret }}
{{- $_ := set $own "redis_ca_file" "/etc/fleetcap-redis/ca.crt" }}
{{- end }}
{{- $settings := mergeOverwrite $own (deepCopy .Values.controller.settings) }}
{{- if (.Values.ingress).enabled }}
{{- /* The built-in certificate must cover each name by which a client or a proxy connects. */}}
{{- $names := append ($settings.other_names | default list) (urlParse $service).hostname }}
{{- range .Values.ingress.hosts }}
{{- $names = append $names .host }}
{{- end }}
{{- $_ := set $settings "other_names" (uniq $names) }}
{{- end }}
{{- include "fleetcap.toml" $settings }}
{{- end }}

{{- define "fleetcap.workerSettings" -}}
{{- $own := dict "join_token_file" "/etc/fleetcap-join/join.token" "recipes_dir" "/etc/fleetcap-recipes" "metrics_listen" "0.0.0.0:7402" }}
{{- include "fleetcap.toml" (mergeOverwrite $own .Values.worker.settings) }}
{{- end }}
