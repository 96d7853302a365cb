apiVersion: seatrial.dev/v1
kind: AuthorizationService
metadata: {name: authz}
spec:
  engine: cerbos
  version: 0.51.0
  replicas: 2
  policy: {configMap: policy}
  decisions: {configMap: requests}
