# Required: an image built from the Dockerfile, with its tag or digest.
image: ""
imagePullSecrets: []
nodeSelector: {}
tolerations: []

operator:
  enabled: true
  replicas: 2
  # false serves the release's namespace alone, and needs no ClusterRole.
  allNamespaces: true
  resources:
    requests: {cpu: 100m, memory: 200Mi}

webhook:
  # The Conversion file, as with --set-file webhook.rules=rules.yaml. The webhook runs only if it is given.
  rules: ""
  # The CRDs with all their versions, likewise. Required with rules.
  crds: ""
  # A Secret with tls.crt and tls.key for RELEASE-webhook.NAMESPACE.svc. Without it, cert-manager makes one.
  tlsSecret: ""
  replicas: 2
  resources:
    requests: {cpu: 100m, memory: 128Mi}

networkPolicy:
  enabled: true
  # Peers that may read the operator's metrics. None given means any.
  metricsFrom: []

# These two need the Prometheus Operator's CRDs.
monitoring:
  podMonitor: false
  alerts: false
  labels: {}
