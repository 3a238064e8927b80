#!/usr/bin/env bash
# Tests the broker with the real Prometheus, HAProxy, Chromium, systemd, dpkg, AWS SDKs, and Kafka clients in Java and
# other languages, all on loopback.
# Given names from tests/interop, such as `test_sqs`, it runs only those.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/install.sh prometheus haproxy chromium fonts-dejavu-core systemd strace dpkg-dev lintian \
    python3 python3-venv python3-seccomp kcat openssl
command -v npx >/dev/null || scripts/install.sh npm
command -v javac >/dev/null || scripts/install.sh default-jdk-headless
command -v mvn >/dev/null || scripts/install.sh maven
kafka_jars=$(scripts/apache_kafka.py classpath)
[[ ${1:-} != --install-only ]] || exit 0
target=${CARGO_TARGET_DIR:-target}
if [[ -z ${MORTARMQ_BIN:-} ]]; then
    cargo build --locked --release
    MORTARMQ_BIN=$target/release/mortarmq
fi
MORTARMQ_BIN=$(realpath "$MORTARMQ_BIN")
export MORTARMQ_BIN PYTHONDONTWRITEBYTECODE=1

tools=$(realpath -m "$target/interop")
[[ -x $tools/bin/python ]] || /usr/bin/python3 -m venv --system-site-packages "$tools"
"$tools/bin/pip" -q install -r tests/interop/requirements.txt
# It needs an older confluent-kafka than the tests use.
[[ -x $tools/quix/bin/python ]] || /usr/bin/python3 -m venv "$tools/quix"
"$tools/quix/bin/pip" -q install quixstreams==3.28.1
[[ -d $tools/node_modules/@aws-sdk ]] ||
    npm install --silent --prefix "$tools" kafkajs@2.2.4 @aws-sdk/client-sqs@3.1193.0
export NODE_PATH=$tools/node_modules PYTHONPATH=$PWD/tests/interop:$PWD/scripts
(($# == 0)) || exec "$tools/bin/python" -m unittest -v "$@"
"$tools/bin/ruff" check --no-cache --line-length 100 tests/interop scripts
"$tools/bin/mypy" --strict --cache-dir /dev/null scripts/*.py
javac -Xlint:all -Werror -proc:none -cp "$kafka_jars" -d "$tools/classes" tests/interop/restarts/apps/*.java perf/src/restarts/*.java
npx --yes oxlint@1.0.0 --deny-warnings docs/browser tests/interop
npx --yes -p typescript@5.8 tsc --noEmit --allowJs --checkJs --strict --target es2022 --module es2022 docs/browser/*.js

promtool test rules scripts/deploy/*.test.yml
"$tools/bin/python" -m unittest discover -s tests/interop -v
