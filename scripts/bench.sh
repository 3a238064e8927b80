#!/usr/bin/env bash
# Builds, installs the peers, and runs the benchmark. Arguments go to `mortarmq-perf suite`.
# With `kafka` as the first, it runs `mortarmq-perf kafka`, which compares with Apache Kafka.
set -euo pipefail
cd "$(dirname "$0")/.."
if [[ ${1:-} == kafka ]]; then
    scripts/install.sh fio python3
    command -v javac >/dev/null || scripts/install.sh default-jdk-headless
    command -v mvn >/dev/null || scripts/install.sh maven
else
    scripts/install.sh redis-server redis-tools nats-server fio
    set -- suite "$@"
fi
cargo build --locked --release --workspace
exec "${CARGO_TARGET_DIR:-target}/release/mortarmq-perf" "$@"
