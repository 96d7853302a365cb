{{/* Each of these takes a list: the root context, and "operator" or "webhook". */}}

{{- define "seatrial.name" -}}
{{ (first .).Release.Name | trunc 50 | trimSuffix "-" }}-{{ last . }}
{{- end }}

{{- define "seatrial.labels" -}}
app.kubernetes.io/name: seatrial-{{ last . }}
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
{{- end }}

{{- define "seatrial.metadata" -}}
metadata:
  name: {{ include "seatrial.name" . }}
  namespace: {{ (first .).Release.Namespace | quote }}
  labels: {{- include "seatrial.labels" . | nindent 4 }}
{{- end }}

{{- define "seatrial.pod" -}}
{{- $values := (first .).Values -}}
securityContext: {runAsNonRoot: true, runAsUser: 65532, seccompProfile: {type: RuntimeDefault}}
imagePullSecrets: {{ toJson $values.imagePullSecrets }}
nodeSelector: {{ toJson $values.nodeSelector }}
tolerations: {{ toJson $values.tolerations }}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- include "seatrial.labels" . | nindent 8 }}
{{- end }}

{{- define "seatrial.container" -}}
{{- $values := (first .).Values -}}
name: {{ last . }}
image: {{ required "set image to one built from Seatrial's Dockerfile" $values.image | quote }}
resources: {{ toJson (get $values (last .)).resources }}
securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
{{- end }}

{{- define "seatrial.budget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "seatrial.metadata" . }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "seatrial.labels" . | nindent 6 }}
{{- end }}
