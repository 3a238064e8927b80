#!/usr/bin/env bash
# Takes three nodes from the last release to this checkout, under load from that release's clients.
# OLD_BIN and MORTARMQ_BIN name binaries to use instead of building them.
set -euo pipefail
cd "$(dirname "$0")/.."
released=c9704f2
target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
old=${OLD_BIN:-$target/released/target/release/mortarmq}
new=${MORTARMQ_BIN:-$target/release/mortarmq}
if [[ -z ${OLD_BIN:-} ]]; then
    mkdir -p "$target/released"
    git archive "$released" | tar -x -C "$target/released"
    (cd "$target/released" && cargo build --locked --release --target-dir target)
fi
[[ -n ${MORTARMQ_BIN:-} ]] || cargo build --locked --release

mkdir -p "$target"
dir=$(mktemp -d -p "$target")
pids=()
trap 'kill -9 $(jobs -p) 2>/dev/null || true; wait 2>/dev/null; rm -rf "$dir"' EXIT
# Node N takes clients on the Nth port, peers on the (N+3)th, and probes on the (N+6)th.
read -ra ports < <(python3 -c '
import socket
held = [socket.create_server(("127.0.0.1", 0)) for _ in range(9)]
print(0, *(each.getsockname()[1] for each in held))')
peers=''
for n in 1 2 3; do peers+="{node_id=$n,peer='127.0.0.1:${ports[n + 3]}',client='127.0.0.1:${ports[n]}'},"; done
export MORTARMQ_SERVER=127.0.0.1:${ports[1]},127.0.0.1:${ports[2]},127.0.0.1:${ports[3]}

fail() { echo "FAILED: $*" >&2 && tail -n 15 "$dir"/*.log >&2 && exit 1; }
within_a_minute() {
    for _ in {1..600}; do "$@" && return; sleep 0.1; done
    fail "timed out: $*"
}
serve() {
    exec "$1" serve --set "node_id=$2" --set "peers=[$peers]" --set "data_dir=${3:-$dir/node-$2}" \
        --set peer_secret=between-nodes --set shards=2 --set segment_max_bytes=1MiB \
        --set "listen_client=127.0.0.1:${ports[$2]}" --set "listen_admin=127.0.0.1:${ports[$2 + 6]}"
}
start() { serve "$1" "$2" 2>>"$dir/node-$2.log" & pids[$2]=$!; }
stop() { kill "${pids[$1]}" && wait "${pids[$1]}"; }
healthy() { for n in 1 2 3; do curl -s "127.0.0.1:${ports[n + 6]}/healthz" | grep -q '"healthy"' || return; done; }
consumed() { (($(wc -l <"$dir/got") >= $1)); }
flowing() { within_a_minute healthy && within_a_minute consumed $(($(wc -l <"$dir/got") + 20000)); }
# Each node leads once it is back, so every release writes what the other has to read.
swap() { stop "$2" && start "$1" "$2" && flowing && "$old" leader transfer "$2" >/dev/null && flowing; }
refused() { ! "${@:2}" 2>"$dir/said" && grep "$1" "$dir/said"; }

echo '== Three old nodes, with an old publisher and an old consumer'
for n in 1 2 3; do start "$old" $n; done
within_a_minute healthy
"$old" topics create orders
for ((n = 0; n < 5000000; n += 500)); do
    [[ ! -e $dir/enough ]] || break
    seq $((n + 1)) $((n + 500))
    sleep 0.02
done | "$old" pub orders --retry-for 60s >"$dir/stored" &
publisher=$!
"$old" sub orders --group billing --retry-for 60s >"$dir/got" &
flowing

echo '== The new binary on nodes 1 and 2'
for n in 1 2; do swap "$new" $n; done
"$new" cluster status
refused 'node 3' "$new" cluster upgrade || fail 'an upgrade beside an old node'
echo '== One step back, on node 2, which has led with the new binary'
swap "$old" 2
"$new" cluster status
echo '== The new binary everywhere'
for n in 2 3; do swap "$new" $n; done
echo '== The upgrade'
[[ $("$new" cluster upgrade) == 2 ]] || fail 'the upgrade'
flowing
"$new" cluster status

echo '== The old binary is refused, with its data or without, and changes nothing'
stop 1
before=$(find "$dir/node-1" -type f -exec cksum {} + | sort)
old_node() (serve "$old" 1)
refused 'format version 2' old_node || fail 'the old binary started'
[[ $before == "$(find "$dir/node-1" -type f -exec cksum {} + | sort)" ]] || fail 'it changed data_dir'
serve "$old" 1 "$dir/blank" 2>"$dir/blank.log" &
within_a_minute grep -m1 'runs release 0.1.0' "$dir/node-2.log"
kill $! && wait $!
[[ -z $(ls "$dir/blank") ]] || fail 'a blank old node joined'
start "$new" 1
flowing

touch "$dir/enough"
wait "$publisher" || fail 'the publisher'
count=$(<"$dir/stored")
has_all() { sort -nu "$dir/got" | cmp -s - <(seq "$count"); }
within_a_minute has_all
"$old" peek orders | cut -f5 | sort -n | cmp - <(seq "$count") || fail 'a message is lost or doubled'
echo "All $count messages are stored once and were consumed; $(($(wc -l <"$dir/got") - count)) were delivered again."
