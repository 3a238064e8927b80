#!/usr/bin/env bash
# Runs three nodes on loopback until Ctrl-C: cluster.sh [DIRECTORY [KEY=VALUE]...]
# Node N takes clients on port 7N88, peers on 7N89, and probes and scrapes on 7N90.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
dir=${1:-data/cluster}
if [[ -z ${MORTARMQ_BIN:-} ]]; then
    cargo build --locked --release --manifest-path "$root/Cargo.toml"
    MORTARMQ_BIN=${CARGO_TARGET_DIR:-$root/target}/release/mortarmq
fi
mkdir -p "$dir"
[[ -s $dir/secret ]] || (umask 077 && head -c 32 /dev/urandom | base64 >"$dir/secret")

peers='' pids=() extra=()
for n in 1 2 3; do peers+="{node_id=$n,peer='127.0.0.1:7${n}89',client='127.0.0.1:7${n}88'},"; done
for setting in "${@:2}"; do extra+=(--set "$setting"); done
trap 'kill "${pids[@]}" 2>/dev/null || true; wait' EXIT
for n in 1 2 3; do
    "$MORTARMQ_BIN" serve --set "node_id=$n" --set "peers=[$peers]" --set "data_dir=$dir/node-$n" \
        --set "peer_secret_file=$dir/secret" --set "listen_client=127.0.0.1:7${n}88" \
        --set "listen_admin=127.0.0.1:7${n}90" --set "listen_kafka=127.0.0.1:7${n}92" \
        "${extra[@]}" 2>"$dir/node-$n.log" &
    pids+=($!)
done
until [[ $(grep -l state=healthy "$dir"/node-?.log | wc -l) == 3 ]]; do
    for pid in "${pids[@]}"; do
        kill -0 "$pid" 2>/dev/null || { grep -h -e ERROR -e '^mortarmq' "$dir"/node-?.log >&2; exit 1; }
    done
    sleep 0.1
done
echo "Nodes 1, 2 and 3 are processes ${pids[*]}, with their logs in $dir. In another terminal:"
echo "export MORTARMQ_SERVER=127.0.0.1:7188,127.0.0.1:7288,127.0.0.1:7388"
wait
