# Every key of the format. Users have files like this one, so it must go on loading, with the same meaning.
apiVersion: seatrial.dev/v1
kind: Conversion
metadata: {name: widgets}
rules:
  - name: first
    kind: Widget
    from: example.com/v1alpha1
    to: example.com/v1
    steps:
      - move: {from: spec.size, to: spec.scale.replicas}
      - move: {from: "spec.parts[*].colour", to: "spec.parts[*].color"}
      - drop: spec.parts[*].legacy
      - set:
          path: spec.timeout
          value: string(self.spec.seconds) + 's'
          reverse: {path: spec.seconds, value: "int(value.replace('s', ''))"}
        when: has(self.spec.seconds)
      - drop: spec.seconds
      - map: {path: spec.mode, values: {fast: Fast, quick: Fast, slow: Slow}}
      - map: {path: spec.debug, values: [{from: true, to: Verbose}, {from: false, to: Quiet}]}
      - move: {from: spec.host, to: spec.hosts}
      - wrap: {path: spec.hosts}
      - wrap: {path: spec.secret, key: name}
      - unwrap: {path: spec.image, key: tag}
      - refuse: {path: spec.gone, because: it has no equivalent}
      - move: {from: status.count, to: status.replicas}
  - kind: [Gizmo]
    from: old.example.com/v1
    to: example.com/v1
    toKind: Gadget
    steps:
      - set: {path: spec.managed, value: "true", overwrite: true}
