apiVersion: seatrial.dev/v1
kind: Conversion
rules:
  - kind: Widget
    from: example.com/v1beta1
    to: example.com/v1
    steps:
      - move: {from: "spec.parts[*].colour", to: "spec.parts[*].color"}
      - map: {path: spec.tier, values: {bronze: silver}}
