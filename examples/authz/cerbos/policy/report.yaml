apiVersion: api.cerbos.dev/v1
resourcePolicy:
  resource: report
  version: default
  rules:
    - actions: [view]
      effect: EFFECT_ALLOW
      roles: [employee, manager]
    - actions: [approve]
      effect: EFFECT_ALLOW
      roles: [manager]
