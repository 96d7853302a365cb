# external-secrets 0.15 to 0.17, which serves only v1.
apiVersion: seatrial.dev/v1
kind: Conversion
rules:
  - kind: ExternalSecret
    from: external-secrets.io/v1alpha1
    to: external-secrets.io/v1beta1
    steps:
      - move: {from: "spec.dataFrom[*].key", to: "spec.dataFrom[*].extract.key"}
      - move: {from: "spec.dataFrom[*].property", to: "spec.dataFrom[*].extract.property"}
      - move: {from: "spec.dataFrom[*].version", to: "spec.dataFrom[*].extract.version"}
      - move: {from: "spec.dataFrom[*].conversionStrategy", to: "spec.dataFrom[*].extract.conversionStrategy"}
      # The default engine is v1 in v1alpha1 and v2 later. Unless it is spelt out, a template would change its meaning.
      - set: {path: spec.target.template.engineVersion, value: "'v1'"}
        when: >-
          !self.spec.?target.template.engineVersion.hasValue() &&
          (self.spec.?target.template.data.hasValue() || self.spec.?target.template.templateFrom.hasValue())

  - kind: ExternalSecret
    from: external-secrets.io/v1beta1
    to: external-secrets.io/v1
    steps:
      - refuse:
          path: spec.target.template.engineVersion
          because: template engine v1 is gone; rewrite the template for v2, and set engineVersion to v2
        when: value == 'v1'

  - kind: ClusterExternalSecret
    from: external-secrets.io/v1beta1
    to: external-secrets.io/v1
    steps:
      - refuse:
          path: spec.externalSecretSpec.target.template.engineVersion
          because: template engine v1 is gone; rewrite the template for v2, and set engineVersion to v2
        when: value == 'v1'

  - kind: [SecretStore, ClusterSecretStore]
    from: external-secrets.io/v1alpha1
    to: external-secrets.io/v1beta1
    steps:
      - unwrap: {path: spec.provider.kubernetes.auth.serviceAccount, key: serviceAccount}

  - kind: [SecretStore, ClusterSecretStore]
    from: external-secrets.io/v1beta1
    to: external-secrets.io/v1
    steps:
      # The provider reads a value that is a JSON object as it read a valueMap.
      - set: {path: "spec.provider.fake.data[*].value", value: toJson(item.valueMap)}
        when: has(item.valueMap)
      - drop: spec.provider.fake.data[*].valueMap
