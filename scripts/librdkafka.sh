#!/usr/bin/env bash
# Runs librdkafka's own tests against the broker, or only those whose numbers are given. Some name
# fixed addresses, so they run in a network namespace that has only loopback. Run it as root.
set -euo pipefail
cd "$(dirname "$0")/.."
target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
exceptions=$PWD/tests/interop/librdkafka-exceptions.txt
source=${LIBRDKAFKA:-$target/librdkafka/node_modules/@confluentinc/kafka-javascript/deps/librdkafka}

if [[ ${1:-} != --inside ]]; then
    scripts/install.sh build-essential libssl-dev libzstd-dev zlib1g-dev iproute2 curl
    [[ -n ${MORTARMQ_BIN:-} ]] || cargo build --locked --release
    [[ -d $source ]] || npm install --silent --ignore-scripts --prefix "$target/librdkafka" @confluentinc/kafka-javascript@1.11.1
    [[ -x $source/tests/test-runner ]] || (
        cd "$source"
        chmod +x configure lds-gen.py
        ./configure --disable-optimization --disable-curl --disable-gssapi && make libs && make -C tests build
    ) >/dev/null
    MORTARMQ_BIN=$(realpath "${MORTARMQ_BIN:-$target/release/mortarmq}") exec unshare --net scripts/librdkafka.sh --inside "$@"
fi
shift
ip link set lo up
logs=$target/librdkafka-logs
rm -rf "$logs" && mkdir -p "$logs"
"$MORTARMQ_BIN" serve --set "data_dir=$logs/data" --set listen_kafka=127.0.0.1:19092 \
    --set partition_default_count=4 2>"$logs/broker" &
broker=$!
trap 'kill $broker; wait $broker; rm -r "$logs/data"' EXIT
curl -sf --noproxy '*' --retry 30 --retry-all-errors --retry-delay 1 -o /dev/null 127.0.0.1:7190/healthz

cd "$source/tests"
echo bootstrap.servers=127.0.0.1:19092 >test.conf
export LD_LIBRARY_PATH=../src:../src-cpp TEST_KAFKA_VERSION=3.9.0 logs
run() {
    TESTS=$1 timeout 300 ./test-runner -L -Q -E -p1 >"$logs/$1" 2>&1 || { echo "failed $1" && return; }
    if grep -aqE " $1_.*\| +PASSED" "$logs/$1"; then echo "passed $1"; else echo "skipped $1"; fi
}
export -f run
if (($#)); then printf '%s\n' "$@"; else printf '%s\n' 0*.c* | cut -c1-4 | sort -u | grep -vxf <(cut -c1-4 "$exceptions"); fi |
    xargs -P "${JOBS:-8}" -I{} bash -c 'run {}' >"$logs/results"
cut -d' ' -f1 "$logs/results" | sort | uniq -c
echo "The logs are in $logs."
! grep failed "$logs/results"
