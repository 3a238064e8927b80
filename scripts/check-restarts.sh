#!/usr/bin/env bash
# Restarts, reshapes and kills the nodes of a cluster under every kind of client, at more length than CI does.
# With --control, it restarts and kills the nodes of Apache Kafka under the same Kafka clients.
# MORTARMQ_BIN names a binary to use instead of building one. RESTARTS_LOGS names a folder to keep the logs in.
set -euo pipefail
case ${1:-} in
    '') case=Ours ;;
    --control) case=Control ;;
    *) echo "usage: $0 [--control]" >&2; exit 2 ;;
esac
exec "$(dirname "$0")/interop.sh" "long_restarts.$case"
