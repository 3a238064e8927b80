#!/usr/bin/env bash
# Checks that a release builds from git and from its packaged crates, and that each binary serves.
# It makes two release builds, so it is not part of CI, which checks the .deb.
set -euo pipefail
cd "$(dirname "$0")/.."
root=$PWD work=$(mktemp -d -p /var/tmp)
trap 'rm -rf "$work"' EXIT
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$root/target}

serves() (
    cd "$(mktemp -d -p "$work")"
    "$1" serve --set listen_client=127.0.0.1:0 --set listen_admin=127.0.0.1:0 2>log &
    trap 'kill $!' EXIT
    for _ in {1..100}; do grep -q state=healthy log || sleep 0.1; done
    MORTARMQ_SERVER=$(sed -n 's/.*listener=client address=//p' log)
    export MORTARMQ_SERVER
    "$1" topics create orders && "$1" pub orders hello
    [[ $("$1" sub orders --group billing --count 1) == hello ]]
)

cargo install --locked --git "file://$root" --root "$work/git" mortarmq
serves "$work/git/bin/mortarmq"

cargo package --locked --workspace --no-verify
patches=()
for crate in "$CARGO_TARGET_DIR"/package/*.crate; do tar -xzf "$crate" -C "$work"; done
for name in shards storage; do
    patches+=(--config "patch.crates-io.mortarmq-$name.path='$(echo "$work/mortarmq-$name"-*)'")
done
cargo install "${patches[@]}" --path "$work"/mortarmq-[0-9]* --root "$work/crates"
serves "$work/crates/bin/mortarmq"
