{{- if .Values.operator.enabled }}
{{- $it := list . "operator" }}
apiVersion: apps/v1
kind: Deployment
{{ include "seatrial.metadata" $it }}
spec:
  replicas: {{ .Values.operator.replicas }}
  selector:
    matchLabels: {{- include "seatrial.labels" $it | nindent 6 }}
  template:
    metadata:
      labels: {{- include "seatrial.labels" $it | nindent 8 }}
    spec:
      serviceAccountName: {{ include "seatrial.name" $it }}
      {{- include "seatrial.pod" $it | nindent 6 }}
      containers:
        - {{- include "seatrial.container" $it | nindent 10 }}
          command: [seatrial, operator, run]
          args:
            - --namespace={{ .Release.Namespace }}
            - --listen=:8080
            {{- if .Values.operator.allNamespaces }}
            - --all-namespaces
            {{- end }}
          env: [{name: TMPDIR, value: /scratch}]
          ports: [{name: metrics, containerPort: 8080}]
          startupProbe: {httpGet: {path: /healthz, port: metrics}, timeoutSeconds: 10, periodSeconds: 2, failureThreshold: 90}
          livenessProbe: {httpGet: {path: /healthz, port: metrics}, timeoutSeconds: 10}
          volumeMounts: [{name: scratch, mountPath: /scratch}]
      volumes: [{name: scratch, emptyDir: {}}]
---
{{ include "seatrial.budget" $it }}
{{- if .Values.networkPolicy.enabled }}
---
# It calls the API server, the engines' pods and the hosts of bundles, so its egress is left open.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "seatrial.metadata" $it }}
spec:
  podSelector:
    matchLabels: {{- include "seatrial.labels" $it | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: metrics}]
      from: {{ toJson .Values.networkPolicy.metricsFrom }}
{{- end }}
{{- end }}
