#!/usr/bin/env bash
# Takes one node, a cluster with one leader and a spread cluster from the last release to this checkout,
# under load from native, Kafka and SQS clients. OLD_BIN and MORTARMQ_BIN name binaries to use instead
# of building them.
set -euo pipefail
cd "$(dirname "$0")/.."
released=1c50a9a
target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
if [[ -z ${OLD_BIN:-} ]]; then
    mkdir -p "$target/released"
    git archive "$released" | tar -x -C "$target/released"
    (cd "$target/released" && cargo build --locked --release --target-dir target)
    OLD_BIN=$target/released/target/release/mortarmq
fi
OLD_HAPROXY_CFG=$(git show "$released:scripts/deploy/haproxy.cfg")
export OLD_HAPROXY_CFG
OLD_BIN=$(realpath "$OLD_BIN") exec scripts/interop.sh upgrade
