#!/usr/bin/env bash
# Runs the deterministic simulator on the seeds from FIRST up to END. The default is 0 to 10000.
# With --census NODES SHARDS it counts the links, messages and bytes of an idle cluster instead.
set -euo pipefail
cd "$(dirname "$0")/.."
[ $# -gt 0 ] || set -- 0 10000
SIMULATE="$*" exec cargo test --locked --profile sim --bin mortarmq -- \
    --ignored --nocapture --exact sim::seeds::simulate
