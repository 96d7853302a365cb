# Gateway API 1.0 to 1.2, experimental channel.
apiVersion: seatrial.dev/v1
kind: Conversion
rules:
  - kind: GRPCRoute
    from: gateway.networking.k8s.io/v1alpha2
    to: gateway.networking.k8s.io/v1

  - kind: ReferenceGrant
    from: gateway.networking.k8s.io/v1alpha2
    to: gateway.networking.k8s.io/v1beta1

  - kind: BackendTLSPolicy
    from: gateway.networking.k8s.io/v1alpha2
    to: gateway.networking.k8s.io/v1alpha3
    steps:
      - drop: spec.targetRef.namespace
        when: value == self.metadata.?namespace.orValue('')
      - refuse:
          path: spec.targetRef.namespace
          because: a policy can now target only its own namespace; move it there
      - move: {from: spec.targetRef, to: spec.targetRefs}
      - wrap: {path: spec.targetRefs}
      - move: {from: spec.tls, to: spec.validation}
      - move: {from: spec.validation.caCertRefs, to: spec.validation.caCertificateRefs}
      - move: {from: spec.validation.wellKnownCACerts, to: spec.validation.wellKnownCACertificates}

  # Both served versions change the type of this field, which only objects from a cluster have.
  - kind: GatewayClass
    from: gateway.networking.k8s.io/v1beta1
    to: gateway.networking.k8s.io/v1beta1
    steps: &features
      - wrap: {path: "status.supportedFeatures[*]", key: name}

  - kind: GatewayClass
    from: gateway.networking.k8s.io/v1
    to: gateway.networking.k8s.io/v1
    steps: *features
