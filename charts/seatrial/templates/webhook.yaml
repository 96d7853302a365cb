{{- if .Values.webhook.rules }}
{{- $it := list . "webhook" }}
{{- $name := include "seatrial.name" $it }}
{{- $files := dict "rules.yaml" .Values.webhook.rules "crds.yaml" (required "webhook.rules needs webhook.crds" .Values.webhook.crds) }}
apiVersion: v1
kind: ConfigMap
{{ include "seatrial.metadata" $it }}
data: {{ toJson $files }}
---
apiVersion: apps/v1
kind: Deployment
{{ include "seatrial.metadata" $it }}
spec:
  replicas: {{ .Values.webhook.replicas }}
  selector:
    matchLabels: {{- include "seatrial.labels" $it | nindent 6 }}
  template:
    metadata:
      labels: {{- include "seatrial.labels" $it | nindent 8 }}
      # The rules are read once, so new rules must bring new pods.
      annotations: {seatrial.dev/configuration: {{ toJson $files | sha256sum | quote }}}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 40
      {{- include "seatrial.pod" $it | nindent 6 }}
      containers:
        - {{- include "seatrial.container" $it | nindent 10 }}
          command: [seatrial, webhook, /etc/seatrial/rules/rules.yaml]
          args:
            - --crds=/etc/seatrial/rules/crds.yaml
            - --tls-cert=/etc/seatrial/tls/tls.crt
            - --tls-key=/etc/seatrial/tls/tls.key
            - --listen=:9443
            - --shutdown-delay=5
          ports: [{name: https, containerPort: 9443}]
          startupProbe: {httpGet: {path: /healthz, port: https, scheme: HTTPS}, timeoutSeconds: 5, periodSeconds: 2, failureThreshold: 60}
          livenessProbe: {httpGet: {path: /healthz, port: https, scheme: HTTPS}, timeoutSeconds: 5}
          readinessProbe: {httpGet: {path: /readyz, port: https, scheme: HTTPS}, timeoutSeconds: 5}
          volumeMounts:
            - {name: rules, mountPath: /etc/seatrial/rules, readOnly: true}
            - {name: tls, mountPath: /etc/seatrial/tls, readOnly: true}
      volumes:
        - {name: rules, configMap: {name: {{ $name }}}}
        - {name: tls, secret: {secretName: {{ .Values.webhook.tlsSecret | default (printf "%s-tls" $name) | quote }}}}
---
apiVersion: v1
kind: Service
{{ include "seatrial.metadata" $it }}
spec:
  selector: {{- include "seatrial.labels" $it | nindent 4 }}
  ports: [{name: https, port: 443, targetPort: https}]
---
{{ include "seatrial.budget" $it }}
{{- if .Values.networkPolicy.enabled }}
---
# An API server's address cannot be known here, so any peer may call. The webhook itself calls nothing.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "seatrial.metadata" $it }}
spec:
  podSelector:
    matchLabels: {{- include "seatrial.labels" $it | nindent 6 }}
  policyTypes: [Ingress, Egress]
  ingress: [{ports: [{port: https}]}]
{{- end }}
{{- if not .Values.webhook.tlsSecret }}
---
apiVersion: cert-manager.io/v1
kind: Issuer
{{ include "seatrial.metadata" $it }}
spec: {selfSigned: {}}
---
apiVersion: cert-manager.io/v1
kind: Certificate
{{ include "seatrial.metadata" $it }}
spec:
  secretName: {{ $name }}-tls
  dnsNames: [{{ $name }}.{{ .Release.Namespace }}.svc]
  issuerRef: {kind: Issuer, name: {{ $name }}}
{{- end }}
{{- end }}
