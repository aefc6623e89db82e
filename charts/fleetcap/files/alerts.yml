# Every controller reports the fleet's gauges, so these rules aggregate with max, not sum.
groups:
  - name: fleetcap
    rules:
      - alert: FleetcapApmOverdue
        expr: max(fleetcap_apm_overdue_hosts) > 0
        labels:
          severity: critical
        annotations:
          summary: The APM restore is overdue on {{ $value }} hosts
          description: "Run `fleetcap apm status` to list the hosts, and `fleetcap apm restore HOST` to enable APM."
      # The worker exports this metric, so the rule works without a controller.
      - alert: FleetcapHostCannotRestoreApm
        expr: fleetcap_worker_apm_overdue_captures > 0
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} cannot restore APM"
          description: The worker is retrying. Run `fleetcap logs JOB` for the output of its `apm.on` command.
      - alert: FleetcapApmOff
        expr: max(fleetcap_apm_unexpected_off_hosts) > 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: APM is off on {{ $value }} hosts, outside a capture and without a hold
          description: "`fleetcap apm status` lists the hosts. Run `fleetcap apm restore HOST`, or `fleetcap worker hold` if it is intended."
      - alert: FleetcapApmProbeFailed
        expr: max(fleetcap_apm_probe_failed_hosts) > 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: The APM probe fails on {{ $value }} hosts, so APM may be off
          description: "`fleetcap apm status` shows the output of `apm.is_on`, which must exit 0 or 1."
      - alert: FleetcapUndoFailed
        expr: max(fleetcap_undo_failed_hosts) > 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $value }} hosts cannot roll back a capture's setup steps"
          description: "The workers are retrying. `fleetcap hosts` lists the captures, and `fleetcap status JOB` shows the error."
      - alert: FleetcapHostsSilent
        expr: max(fleetcap_hosts_enrolled - fleetcap_hosts_online) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value }} hosts are offline and unavailable for jobs"
          description: "Run `fleetcap hosts` to list them, and `fleetcap hosts remove` to remove a decommissioned host."
      - alert: FleetcapHostsInConflict
        expr: max(fleetcap_hosts_in_conflict) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value }} hosts have two live workers with one identity, and are unavailable for jobs"
          description: On each clone, empty the worker's data directory and enroll it under a new name.
      - alert: FleetcapStoreFilling
        expr: >-
          predict_linear(fleetcap_store_free_bytes[2h], 12 * 3600) < fleetcap_store_reserve_bytes
          and fleetcap_store_free_bytes > fleetcap_store_reserve_bytes
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: The file store of {{ $labels.instance }} is predicted to be full within 12 hours
          description: Set `[retention]` in controller.toml, or delete files with `fleetcap delete JOB`.
      # An upload that would use the reserve is rejected, so free space stays above the reserve.
      - alert: FleetcapStoreFull
        expr: fleetcap_store_free_bytes < fleetcap_store_reserve_bytes + 256 * 1024 * 1024
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: The file store of {{ $labels.instance }} is full
          description: Hosts retain their files and retry the uploads. Free space with `fleetcap delete JOB`.
      - alert: FleetcapNoEngine
        expr: absent(fleetcap_engine_leader == 1)
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: No fleetcap controller is the leader, so no job can start
          description: Hosts still end captures at their deadlines, but no controller detects an overdue APM restore.
      - alert: FleetcapQueueDown
        expr: fleetcap_queue_up == 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} cannot reach Redis, so no job can start"
          description: Hosts still end captures at their deadlines. Run `fleetcap doctor` for details.
      - alert: FleetcapRecordDown
        expr: fleetcap_record_up == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} cannot read or write its database"
          description: The controller cannot report overdue APM restores until the database recovers. Check its log for the error.
      - alert: FleetcapCertificateExpiring
        expr: fleetcap_certificate_expiry_timestamp_seconds - time() < 7 * 86400
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: The certificate of {{ $labels.instance }} expires within a week
          description: Uploads fail after the certificate expires. Renew the files in `[tls]`.
      - alert: FleetcapRecorderTroubled
        expr: max(max_over_time(fleetcap_recorders_troubled[2m])) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value }} flight recorders have errors, so their recordings are incomplete"
          description: "Run `fleetcap recorder list` for the affected hosts and the errors."
