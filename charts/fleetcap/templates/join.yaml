{{- if and .Values.worker.enabled (not .Values.worker.joinSecret) }}
{{- $name := include "fleetcap.name" . }}
{{- $this := list . "join" }}
{{- $account := include "fleetcap.serviceAccountName" (list . "controller") }}
{{- if eq $account "default" }}
{{- fail "the ServiceAccount `default` would let every pod in the namespace replace the join token: set controller.serviceAccount.name or worker.joinSecret" }}
{{- end }}
# The controller's pod fills this in, and may touch nothing else. Workers wait until it has.
apiVersion: v1
kind: Secret
metadata: {{- include "fleetcap.metadata" $this | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "fleetcap.metadata" $this | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [secrets], resourceNames: [{{ $name }}-join], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "fleetcap.metadata" $this | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-join}
subjects:
  - {kind: ServiceAccount, name: {{ quote $account }}, namespace: {{ quote .Release.Namespace }}}
{{- end }}
