groups:
  - name: seatrial-operator
    rules:
      - alert: SeatrialHasNoLeader
        expr: absent(seatrial_operator_leader == 1)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: No operator leads. The engines go on serving, but nothing is rolled out or repaired.
      - alert: AuthorizationServiceNotReady
        expr: seatrial_operator_ready == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No revision of {{ $labels.namespace }}/{{ $labels.name }} serves.
      - alert: AuthorizationChangeHeld
        expr: seatrial_operator_holding == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: A change to {{ $labels.namespace }}/{{ $labels.name }} alters decisions, and waits for review.
      - alert: AuthorizationRolloutFailed
        expr: increase(seatrial_operator_failed_upgrades_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: A rollout of {{ $labels.namespace }}/{{ $labels.name }} failed. Its conditions say why.
      - alert: AuthorizationServiceKeepsDrifting
        expr: increase(seatrial_operator_drift_events_total[30m]) > 5
        labels: {severity: warning}
        annotations:
          summary: Something keeps changing {{ $labels.namespace }}/{{ $labels.name }}. Its Events name the writer.
  - name: seatrial-webhook
    rules:
      - alert: SeatrialWebhookDown
        expr: absent(seatrial_webhook_objects_total)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No conversion webhook can be scraped. Reads and writes at other versions may be failing.
      - alert: SeatrialConversionsFail
        expr: sum(increase(seatrial_webhook_reviews_total{result="failure"}[10m])) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The conversion rules fail on some object. The webhook's log names it.
      - alert: SeatrialCertificateNotReloaded
        expr: sum(increase(seatrial_webhook_certificate_reloads_total{result="failure"}[30m])) > 0
        labels: {severity: warning}
        annotations:
          summary: The webhook could not load a new certificate, and still serves the old one.
