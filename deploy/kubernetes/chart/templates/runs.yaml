{{- $namespace := include "runsNamespace" . -}}
apiVersion: v1
kind: Namespace
metadata:
  name: {{ $namespace }}
  labels: {{- include "labels" . | nindent 4 }}
    pod-security.kubernetes.io/enforce: {{ .Values.runs.podSecurity }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ .Release.Name }}
  namespace: {{ $namespace }}
  labels: {{- include "labels" . | nindent 4 }}
rules:
  - {apiGroups: [batch], resources: [jobs], verbs: [create, list, deletecollection]}
  - {apiGroups: [""], resources: [pods, events], verbs: [list]}
  # Only for a dry run at the server's start. Whoever may create Jobs can have any pod made already.
  - {apiGroups: [""], resources: [pods], verbs: [create]}
  # A run's Secret belongs to its Job, and goes with that.
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ .Release.Name }}
  namespace: {{ $namespace }}
  labels: {{- include "labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ .Release.Name }}}
subjects:
  - {kind: ServiceAccount, name: {{ .Release.Name }}, namespace: {{ quote .Release.Namespace }}}
