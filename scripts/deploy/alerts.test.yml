rule_files: [alerts.yml]

tests:
  - name: the identity holds, and then one message goes missing
    interval: 1m
    input_series:
      - series: 'mortarmq_topic_messages_produced_total{job="mortarmq",instance="a",topic="t"}'
        values: 10 11
      - series: 'mortarmq_topic_messages_delivered_total{job="mortarmq",instance="a",topic="t"}'
        values: 4 4
      - series: 'mortarmq_topic_messages_dropped_total{job="mortarmq",instance="a",topic="t"}'
        values: 1 1
      - series: 'mortarmq_topic_messages_dlq_total{job="mortarmq",instance="a",topic="t"}'
        values: 2 2
      - series: 'mortarmq_partition_depth{job="mortarmq",instance="a",topic="t",partition="0"}'
        values: 1 1
      - series: 'mortarmq_partition_depth{job="mortarmq",instance="a",topic="t",partition="1"}'
        values: 2 2
    alert_rule_test:
      - {eval_time: 0m, alertname: MortarMQIdentityDrift}
      - eval_time: 1m
        alertname: MortarMQIdentityDrift
        exp_alerts:
          - exp_labels: {job: mortarmq, instance: a, topic: t, severity: critical}
            exp_annotations: {summary: The counters of t do not add up}

  - name: two nodes report one drop
    interval: 1m
    input_series:
      - series: 'mortarmq_topic_messages_dropped_total{job="mortarmq",instance="a",topic="t"}'
        values: 0 0 1
      - series: 'mortarmq_topic_messages_dropped_total{job="mortarmq",instance="b",topic="t"}'
        values: 0 0 1
    alert_rule_test:
      - {eval_time: 1m, alertname: MortarMQMessagesDropped}
      - eval_time: 2m
        alertname: MortarMQMessagesDropped
        exp_alerts:
          - exp_labels: {job: mortarmq, topic: t, severity: warning}
            exp_annotations: {summary: t gave up messages without a copy}

  - name: two nodes report one dead letter
    interval: 1m
    input_series:
      - series: 'mortarmq_topic_messages_produced_total{job="mortarmq",instance="a",topic="t_dlq"}'
        values: 0 0 1
      - series: 'mortarmq_topic_messages_produced_total{job="mortarmq",instance="b",topic="t_dlq"}'
        values: 0 0 1
      - series: 'mortarmq_topic_messages_produced_total{job="mortarmq",instance="a",topic="t"}'
        values: 0 5 9
    alert_rule_test:
      - {eval_time: 1m, alertname: MortarMQDeadLetters}
      - eval_time: 2m
        alertname: MortarMQDeadLetters
        exp_alerts:
          - exp_labels: {job: mortarmq, topic: t_dlq, severity: warning}
            exp_annotations: {summary: t_dlq has new dead letters}

  - name: one group's lag grows while another's is large but shrinks
    interval: 1m
    input_series:
      - series: 'mortarmq_stats_group_backlog{job="mortarmq",instance="a",topic="t",group="g"}'
        values: 2000+100x15
      - series: 'mortarmq_stats_group_backlog{job="mortarmq",instance="a",topic="t",group="h"}'
        values: 9000-100x15
    alert_rule_test:
      - {eval_time: 5m, alertname: MortarMQLagGrowing}
      - eval_time: 12m
        alertname: MortarMQLagGrowing
        exp_alerts:
          - exp_labels: {job: mortarmq, topic: t, group: g, severity: warning}
            exp_annotations: {summary: g keeps falling behind on t}

  - name: a node is cut off while the rest go on
    interval: 1m
    input_series:
      - series: 'mortarmq_quorum_state{job="mortarmq",instance="a"}'
        values: 0 1 1 1 1
      - series: 'mortarmq_quorum_state{job="mortarmq",instance="b"}'
        values: 0 2 2 2 2
    alert_rule_test:
      - {eval_time: 2m, alertname: MortarMQSoft}
      - eval_time: 4m
        alertname: MortarMQSoft
        exp_alerts:
          - exp_labels: {job: mortarmq, severity: warning}
            exp_annotations: {summary: A follower is away or behind}

  - name: the majority is lost
    interval: 1m
    input_series:
      - series: 'mortarmq_quorum_state{job="mortarmq",instance="a"}'
        values: 1 1 2 2
      - series: 'mortarmq_quorum_state{job="mortarmq",instance="b"}'
        values: 2 2 2 2
    alert_rule_test:
      - {eval_time: 1m, alertname: MortarMQReadOnly}
      - eval_time: 3m
        alertname: MortarMQReadOnly
        exp_alerts:
          - exp_labels: {job: mortarmq, severity: critical}
            exp_annotations: {summary: Some or all shards take no writes}

  - name: the epoch rises, and then falls
    interval: 1m
    input_series:
      - series: 'mortarmq_leader_epoch{job="mortarmq",instance="a"}'
        values: 3 4 2
    alert_rule_test:
      - {eval_time: 1m, alertname: MortarMQEpochFell}
      - eval_time: 2m
        alertname: MortarMQEpochFell
        exp_alerts:
          - exp_labels: {job: mortarmq, instance: a, severity: critical}
            exp_annotations: {summary: The leader epoch fell}

  - name: a sequence is absent during a restart, and later falls
    interval: 1m
    input_series:
      - series: 'mortarmq_partition_last_seq{job="mortarmq",instance="a",topic="t",partition="0"}'
        values: 9 stale 9 8
    alert_rule_test:
      - {eval_time: 2m, alertname: MortarMQSequenceFell}
      - eval_time: 3m
        alertname: MortarMQSequenceFell
        exp_alerts:
          - exp_labels: {job: mortarmq, instance: a, topic: t, partition: '0', severity: critical}
            exp_annotations: {summary: The last sequence of t fell}

  - name: the last node goes
    interval: 1m
    input_series:
      - series: 'up{job="mortarmq",instance="a"}'
        values: 0 0 0 0
      - series: 'up{job="mortarmq",instance="b"}'
        values: 1 1 0 0
    alert_rule_test:
      - {eval_time: 1m, alertname: MortarMQDown}
      - eval_time: 3m
        alertname: MortarMQDown
        exp_alerts:
          - exp_labels: {job: mortarmq, severity: critical}
            exp_annotations: {summary: No node can be scraped}
