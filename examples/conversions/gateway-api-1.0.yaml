# Gateway API 0.6 to 1.0, which drops v1alpha2 of three kinds and checks in CEL what its webhook used to check.
# The target is v1beta1, which both releases serve.
apiVersion: seatrial.dev/v1
kind: Conversion
rules:
  - kind: [GatewayClass, Gateway, HTTPRoute, ReferenceGrant]
    from: gateway.networking.k8s.io/v1alpha2
    to: gateway.networking.k8s.io/v1beta1

  - kind: Gateway
    from: gateway.networking.k8s.io/v1beta1
    to: gateway.networking.k8s.io/v1beta1
    steps:
      # These protocols ignored a hostname, and now refuse one.
      - drop: spec.listeners[*].hostname
        when: item.protocol in ['TCP', 'UDP']
