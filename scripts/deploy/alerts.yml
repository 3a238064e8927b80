# Every node reports the same replicated counters, so these take the largest and never the sum.
# The identity and the figures that may not fall are checked on each node by itself.
groups:
  - name: mortarmq
    rules:
      - alert: MortarMQIdentityDrift
        expr: |
          mortarmq_topic_messages_produced_total
            - mortarmq_topic_messages_delivered_total
            - mortarmq_topic_messages_dropped_total
            - mortarmq_topic_messages_dlq_total
            - sum without (partition) (mortarmq_partition_depth) != 0
        labels: {severity: critical}
        annotations: {summary: "The counters of {{ $labels.topic }} do not add up"}
      - alert: MortarMQMessagesDropped
        expr: max by (job, topic) (increase(mortarmq_topic_messages_dropped_total[5m])) > 0
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.topic }} gave up messages without a copy"}
      # The dead-letter topic's own count rises at once. dlq_total waits for the slowest group.
      - alert: MortarMQDeadLetters
        expr: max by (job, topic) (increase(mortarmq_topic_messages_produced_total{topic=~".+_dlq"}[5m])) > 0
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.topic }} has new dead letters"}
      - alert: MortarMQLagGrowing
        expr: |
          max by (job, topic, group) (mortarmq_group_lag) > 1000
            and max by (job, topic, group) (deriv(mortarmq_group_lag[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.group }} keeps falling behind on {{ $labels.topic }}"}
      - alert: MortarMQSoft
        expr: min by (job) (mortarmq_quorum_state) == 1
        for: 2m
        labels: {severity: warning}
        annotations: {summary: "A follower is away or behind"}
      # The smallest, since a node that is cut off says 2 while the rest go on.
      - alert: MortarMQReadOnly
        expr: min by (job) (mortarmq_quorum_state) == 2
        for: 30s
        labels: {severity: critical}
        annotations: {summary: "No node takes writes"}
      - alert: MortarMQEpochFell
        expr: resets(mortarmq_leader_epoch[10m]) > 0
        labels: {severity: critical}
        annotations: {summary: "The leader epoch fell"}
      # Deleting a topic and making it again also fires this.
      - alert: MortarMQSequenceFell
        expr: resets(mortarmq_partition_last_seq[10m]) > 0
        labels: {severity: critical}
        annotations: {summary: "The last sequence of {{ $labels.topic }} fell"}
      - alert: MortarMQDown
        expr: max by (job) (up{job=~"mortarmq.*"}) == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "No node can be scraped"}
