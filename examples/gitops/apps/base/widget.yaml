apiVersion: example.com/v1beta1
kind: Widget
metadata:
  name: basket
spec:
  replicas: 1
  minReplicas: 1
  parts:
    - name: handle
      colour: red
