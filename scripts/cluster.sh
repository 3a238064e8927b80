#!/usr/bin/env bash
# Runs three nodes on loopback until Ctrl-C: cluster.sh [DIRECTORY [KEY=VALUE]...]
# Adds node N to those, and runs it until Ctrl-C: cluster.sh add N [DIRECTORY [KEY=VALUE]...]
# Node N takes clients on port 7N88, peers on 7N89, probes and scrapes on 7N90, Kafka on 7N92 and SQS on 7N93.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
added=
if [[ ${1:-} == add ]]; then
    [[ ${2:-} == [4-9] ]] || { echo "give the new node's id, from 4 to 9" >&2; exit 2; }
    added=$2
    shift 2
fi
dir=${1:-data/cluster}
if [[ -z ${MORTARMQ_BIN:-} ]]; then
    cargo build --locked --release --manifest-path "$root/Cargo.toml"
    MORTARMQ_BIN=${CARGO_TARGET_DIR:-$root/target}/release/mortarmq
fi

pids=() extra=()
for setting in "${@:2}"; do extra+=(--set "$setting"); done
trap 'kill "${pids[@]}" 2>/dev/null || true; wait' EXIT
serve() {
    "$MORTARMQ_BIN" serve --set "node_id=$1" --set "$2" --set "data_dir=$dir/node-$1" \
        --set "peer_secret_file=$dir/secret" --set "listen_client=127.0.0.1:7${1}88" \
        --set "listen_peer=127.0.0.1:7${1}89" --set "listen_admin=127.0.0.1:7${1}90" \
        --set "listen_kafka=127.0.0.1:7${1}92" --set "listen_sqs=127.0.0.1:7${1}93" \
        "${extra[@]}" 2>"$dir/node-$1.log" &
    pids+=($!)
}

if [[ $added ]]; then
    [[ -s $dir/secret ]] || { echo "no cluster has run in $dir; start one first" >&2; exit 2; }
    join='' servers=''
    for log in "$dir"/node-?.log; do
        join+="'127.0.0.1:7${log: -5:1}89'," servers+=",127.0.0.1:7${log: -5:1}88"
    done
    export MORTARMQ_SERVER=${servers#,}
    serve "$added" "join=[$join]"
    "$MORTARMQ_BIN" cluster add "$added" --peer "127.0.0.1:7${added}89" --client "127.0.0.1:7${added}88"
    "$MORTARMQ_BIN" cluster wait
    echo "Node $added is process ${pids[*]}, and has caught up."
    wait
    exit
fi

mkdir -p "$dir"
[[ -s $dir/secret ]] || (umask 077 && head -c 32 /dev/urandom | base64 >"$dir/secret")
peers=''
for n in 1 2 3; do peers+="{node_id=$n,peer='127.0.0.1:7${n}89',client='127.0.0.1:7${n}88'},"; done
for n in 1 2 3; do serve $n "peers=[$peers]"; done
until [[ $(grep -lE 'state=(healthy|soft)' "$dir"/node-[123].log | wc -l) == 3 ]]; do
    for pid in "${pids[@]}"; do
        kill -0 "$pid" 2>/dev/null || { grep -h -e ERROR -e '^mortarmq' "$dir"/node-?.log >&2; exit 1; }
    done
    sleep 0.1
done
echo "Nodes 1, 2 and 3 are processes ${pids[*]}, with their logs in $dir. In another terminal:"
echo "export MORTARMQ_SERVER=127.0.0.1:7188,127.0.0.1:7288,127.0.0.1:7388"
wait
