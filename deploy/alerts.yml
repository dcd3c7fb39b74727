# Prometheus rules for booblik-relay. The first expects the scrape job to be called booblik-relay.
groups:
  - name: booblik-relay
    rules:
      - alert: BooblikRelayDown
        expr: up{job="booblik-relay"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The relay does not answer, and retention does not wait. Read its log, and run `booblik-relay check`.
      - alert: BooblikRelayHalted
        expr: booblik_relay_halted == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.topic }} partition {{ $labels.partition }} has halted. /ready names the cause and the command."
      - alert: BooblikRelayNotReady
        expr: booblik_relay_ready == 0 unless on (job, instance, route, topic) booblik_relay_halted == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.topic }} is stalled. /ready names the cause."
      - alert: BooblikRelayFileRefused
        expr: booblik_relay_config_accepted == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The routes file is refused, so the old routes go on and a restart would fail. /stats names the mistake.
      - alert: BooblikRelayFallingBehind
        expr: booblik_relay_lag_records > 10000 and deriv(booblik_relay_lag_records[10m]) >= 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.topic }} partition {{ $labels.partition }} is not catching up."
      # A skip can come before a new process's first scrape, where increase() would not see it.
      - alert: BooblikRelaySkippedRecords
        expr: >-
          increase(booblik_relay_skipped_records_total[15m]) > 0
          or (booblik_relay_skipped_records_total > 0 unless booblik_relay_skipped_records_total offset 15m > 0)
        labels: {severity: warning}
        annotations:
          summary: "A policy passed over records of {{ $labels.topic }}. The log has their offsets."
      - alert: BooblikRelayDeadLetters
        expr: >-
          increase(booblik_relay_dead_letters_total[15m]) > 0
          or (booblik_relay_dead_letters_total > 0 unless booblik_relay_dead_letters_total offset 15m > 0)
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.topic }} has new dead letters in STATE_DIR/dead-letters."
      - alert: BooblikRelayRepeatedRecords
        expr: >-
          increase(booblik_relay_repeated_records_total[15m]) > 0
          or (booblik_relay_repeated_records_total > 0 unless booblik_relay_repeated_records_total offset 15m > 0)
        labels: {severity: warning}
        annotations:
          summary: "Kafka did not keep a transaction whole, so records of {{ $labels.topic }} may have arrived twice. None is lost."
