apiVersion: example.com/v1beta1
kind: Widget
metadata:
  name: basket
  namespace: shop
  labels: {team: storefront}
spec:
  replicas: 3
  minReplicas: 1
  tier: gold
  parts:
    - name: handle
      colour: red
---
apiVersion: example.com/v1beta1
kind: Widget
metadata:
  name: search
  namespace: shop
  labels: {team: storefront}
spec:
  replicas: 2
  minReplicas: 2
  tier: silver
