apiVersion: seatrial.dev/v1
kind: AuthorizationService
metadata:
  name: authz
spec:
  engine: openfga
  version: v1.18.3
  replicas: 2
  policy:
    configMap: policy
  decisions:
    configMap: requests
  openfga:
    datastore: postgres
    secret: openfga # datastore_uri and preshared_key
    store: documents
