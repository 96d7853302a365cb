apiVersion: example.com/v1beta1
kind: Widget
metadata:
  name: invoices
  namespace: billing
  labels: {team: payments}
spec:
  replicas: 1
  minReplicas: 1
  tier: bronze
---
apiVersion: example.com/v1beta1
kind: Widget
metadata:
  name: ledger
  namespace: billing
  labels: {team: payments}
spec:
  replicas: 2
  tier: gold
