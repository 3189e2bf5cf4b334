# Rules over the metrics of `tailbox monitor`. Each has an entry in docs/runbook.md.
# tailbox_finding is 0 if fine, 1 for a warning, 2 if critical, 3 if it could not tell.
groups:
  - name: tailbox
    rules:
      - alert: TailboxGap
        expr: tailbox_finding{check="gap"} == 2
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.name }}: the {{ $labels.stage }} has a gap", runbook: "docs/runbook.md#tailboxgap"}
      - alert: TailboxSlotAtRisk
        expr: tailbox_finding{check="room"} > 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.name }}: the slot is running out of room", runbook: "docs/runbook.md#tailboxslotatrisk"}
      - alert: TailboxNotPublishing
        expr: max by (name) (tailbox_finding{check=~"state|progress|standby|registered|lease|sending"} == 2)
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.name }}: events are not reaching Kafka", runbook: "docs/runbook.md#tailboxnotpublishing"}
      - alert: TailboxBacklogOld
        expr: tailbox_oldest_undelivered_seconds > 300
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.name }}: events wait for over five minutes", runbook: "docs/runbook.md#tailboxbacklogold"}
      - alert: TailboxScheduledOverdue
        expr: tailbox_scheduled_overdue_seconds > 60
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.name }}: scheduled events are not released", runbook: "docs/runbook.md#tailboxscheduledoverdue"}
      - alert: TailboxOrphanSlot
        expr: tailbox_finding{check="orphan"} > 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.name }}: a slot has no reader", runbook: "docs/runbook.md#tailboxorphanslot"}
      - alert: TailboxConsumerStalled
        expr: tailbox_finding{check=~"lag|backfill"} == 2
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.consumer }} has unread records and does not move", runbook: "docs/runbook.md#tailboxconsumerstalled"}
      - alert: TailboxConsumerBehind
        expr: tailbox_finding{check="lag"} == 1
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.consumer }} is over five minutes behind", runbook: "docs/runbook.md#tailboxconsumerbehind"}
      - alert: TailboxCircuitOpen
        expr: tailbox_consumer_open_circuits > 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "A handler of {{ $labels.consumer }} fails for every event", runbook: "docs/runbook.md#tailboxcircuitopen"}
      - alert: TailboxEventsUnhandled
        expr: tailbox_finding{check=~"subscription|handler|ignored"} > 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.consumer }} may be missing events that it needs", runbook: "docs/runbook.md#tailboxeventsunhandled"}
      - alert: TailboxEventsParked
        expr: tailbox_consumer_parked > 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.consumer }} has parked events", runbook: "docs/runbook.md#tailboxeventsparked"}
      - alert: TailboxEffectsStuck
        expr: tailbox_finding{check=~"effects|effect_handler"} > 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.consumer }} has calls that are not being confirmed", runbook: "docs/runbook.md#tailboxeffectsstuck"}
      - alert: TailboxBlind
        expr: >-
          max by (name) (tailbox_finding{check="reachable"} == 3)
          or max by (name) (time() - tailbox_checked_timestamp_seconds > 180)
          or absent(tailbox_health)
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "The monitor cannot see the whole pipeline", runbook: "docs/runbook.md#tailboxblind"}
