{{- if .Values.operator.enabled }}
{{- $it := list . "operator" }}
{{- $account := include "seatrial.name" $it }}
apiVersion: v1
kind: ServiceAccount
{{ include "seatrial.metadata" $it }}
{{- range $purpose, $rules := .Files.Get "files/rules.json" | fromJson }}
{{- $everywhere := and (eq $purpose "work") $.Values.operator.allNamespaces }}
{{- $kind := ternary "ClusterRole" "Role" $everywhere }}
{{- $name := printf "%s-%s-%s" $account $purpose $.Release.Namespace }}
{{- $metadata := merge (dict "name" $name) (ternary (dict) (dict "namespace" $.Release.Namespace) $everywhere) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {{ toJson $metadata }}
rules: {{- toYaml $rules | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{ toJson $metadata }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $name }}}
subjects: [{kind: ServiceAccount, name: {{ $account }}, namespace: {{ $.Release.Namespace | quote }}}]
{{- end }}
{{- end }}
