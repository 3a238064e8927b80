#!/usr/bin/env bash
# Runs the deterministic simulator on the seeds from FIRST up to END. The default is 0 to 10000.
set -euo pipefail
cd "$(dirname "$0")/.."
exec cargo run --locked --profile sim -p mortarmq-shards --features sim --example simulate -- \
    "${1:-0}" "${2:-10000}"
