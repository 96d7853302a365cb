# A release that only adds v1, and stores it.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: widgets.example.com
spec:
  group: example.com
  scope: Namespaced
  names: {kind: Widget, plural: widgets}
  versions:
    - name: v1beta1
      served: true
      storage: false
      schema: &schema
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              properties:
                replicas: {type: integer}
                minReplicas: {type: integer}
                tier:
                  type: string
                  enum: [bronze, silver, gold]
                parts:
                  type: array
                  items:
                    type: object
                    properties:
                      name: {type: string}
                      colour: {type: string}
    - name: v1
      served: true
      storage: true
      schema: *schema
