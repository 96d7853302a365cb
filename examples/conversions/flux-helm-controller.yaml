# Flux's helm-controller 0.37 to 1.0, where v2 becomes the storage version and lacks four fields.
apiVersion: seatrial.dev/v1
kind: Conversion
rules:
  - kind: HelmRelease
    from: helm.toolkit.fluxcd.io/v2beta1
    to: helm.toolkit.fluxcd.io/v2beta2

  - kind: HelmRelease
    from: helm.toolkit.fluxcd.io/v2beta2
    to: helm.toolkit.fluxcd.io/v2
    steps:
      # valuesFile was merged before valuesFiles.
      - set:
          path: spec.chart.spec.valuesFiles
          value: "[self.spec.chart.spec.valuesFile] + self.spec.chart.spec.?valuesFiles.orValue([])"
        when: self.spec.?chart.spec.valuesFile.orValue('') != ''
      - drop: spec.chart.spec.valuesFile

      # Kustomize applies strategic merges first, then patches, then JSON patches. One list keeps that order.
      - set:
          path: spec.postRenderers[*].kustomize.patches
          value: |
            item.kustomize.?patchesStrategicMerge.orValue([]).map(p, {'patch': dyn(toYaml(p))})
            + item.kustomize.?patches.orValue([])
            + item.kustomize.?patchesJson6902.orValue([]).map(p, {'patch': dyn(toYaml(p.patch)), 'target': p.target})
        when: item.?kustomize.patchesStrategicMerge.hasValue() || item.?kustomize.patchesJson6902.hasValue()
      - drop: spec.postRenderers[*].kustomize.patchesStrategicMerge
      - drop: spec.postRenderers[*].kustomize.patchesJson6902

      # The controller keeps the revision in status.history.
      - drop: status.lastAppliedRevision
