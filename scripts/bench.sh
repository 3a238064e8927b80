#!/usr/bin/env bash
# Builds, installs the peers, and runs the benchmark. Arguments go to `mortarmq-perf suite`.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/install.sh redis-server redis-tools nats-server fio
cargo build --locked --release --workspace
exec "${CARGO_TARGET_DIR:-target}/release/mortarmq-perf" suite "$@"
