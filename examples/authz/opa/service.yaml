apiVersion: seatrial.dev/v1
kind: AuthorizationService
metadata: {name: authz}
spec:
  engine: opa
  version: 1.9.0
  replicas: 2
  policy: {configMap: policy}
  decisions: {configMap: requests}
