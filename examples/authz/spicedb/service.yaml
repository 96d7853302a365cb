apiVersion: seatrial.dev/v1
kind: AuthorizationService
metadata: {name: authz}
spec:
  engine: spicedb
  version: v1.52.0
  replicas: 2
  policy: {configMap: policy}
  decisions: {configMap: requests}
  spicedb:
    datastore: postgres
    secret: spicedb                    # datastore_uri and preshared_key
    updateGraph: {configMap: update-graph}
    migration: {secret: spicedb-owner} # a datastore_uri that only the Job gets
