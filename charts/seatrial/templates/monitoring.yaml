{{- $metadata := dict "name" .Release.Name "namespace" .Release.Namespace "labels" .Values.monitoring.labels }}
{{- if .Values.monitoring.podMonitor }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{ toJson $metadata }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/instance: {{ .Release.Name | quote }}}
  podMetricsEndpoints:
    # The label namespace is that of the AuthorizationService.
    - {port: metrics, honorLabels: true}
    # Its certificate names its Service, and Prometheus calls the pod.
    - {port: https, scheme: https, tlsConfig: {insecureSkipVerify: true}}
{{- end }}
{{- if .Values.monitoring.alerts }}
{{- $groups := list }}
{{- range (.Files.Get "files/alerts.yaml" | fromYaml).groups }}
{{- if ternary $.Values.operator.enabled $.Values.webhook.rules (eq .name "seatrial-operator") }}
{{- $groups = append $groups . }}
{{- end }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{ toJson $metadata }}
spec:
  groups: {{- toYaml $groups | nindent 4 }}
{{- end }}
