#!/usr/bin/env bash
# Builds target/mortarmq_VERSION_ARCH.deb, and prints its path.
set -euo pipefail
cd "$(dirname "$0")/.."
target=${CARGO_TARGET_DIR:-target}
if [[ -z ${MORTARMQ_BIN:-} ]]; then
    cargo build --locked --release
    MORTARMQ_BIN=$target/release/mortarmq
fi
version=$("$MORTARMQ_BIN" --version | cut -d' ' -f2) arch=$(dpkg --print-architecture)
root=$(mktemp -d)
trap 'rm -rf "$root"' EXIT
chmod 755 "$root"
put() { install -D -m "${2:-644}" /dev/stdin "$root/$1"; }

install -D -s "$MORTARMQ_BIN" "$root/usr/bin/mortarmq"
put usr/lib/systemd/system/mortarmq.service <scripts/deploy/mortarmq.service
sed 's|^data_dir = .*|data_dir = "/var/lib/mortarmq"|' scripts/deploy/mortarmq.toml | put etc/mortarmq/mortarmq.toml
"$MORTARMQ_BIN" man | gzip -9n | put usr/share/man/man1/mortarmq.1.gz
"$MORTARMQ_BIN" completions bash | put usr/share/bash-completion/completions/mortarmq
"$MORTARMQ_BIN" completions zsh | put usr/share/zsh/vendor-completions/_mortarmq
"$MORTARMQ_BIN" completions fish | put usr/share/fish/vendor_completions.d/mortarmq.fish
put usr/share/doc/mortarmq/README.md <README.md
put usr/share/doc/mortarmq/copyright <LICENSE
cp -r docs scripts/deploy "$root/usr/share/doc/mortarmq"

echo /etc/mortarmq/mortarmq.toml | put DEBIAN/conffiles
put DEBIAN/control <<CONTROL
Package: mortarmq
Version: $version
Architecture: $arch
Maintainer: The MortarMQ project
Section: net
Depends: libc6 (>= $(getconf GNU_LIBC_VERSION | cut -d' ' -f2)), libgcc-s1, passwd
Description: message broker that syncs before it acknowledges
CONTROL
put DEBIAN/postinst 755 <<'POSTINST'
#!/bin/sh
set -e
getent passwd mortarmq >/dev/null ||
    useradd --system --user-group --home-dir /var/lib/mortarmq --shell /usr/sbin/nologin mortarmq
install -d -o mortarmq -g mortarmq -m 700 /var/lib/mortarmq
[ ! -d /run/systemd/system ] || systemctl daemon-reload
POSTINST
put DEBIAN/prerm 755 <<'PRERM'
#!/bin/sh
set -e
[ "$1" != remove ] || [ ! -d /run/systemd/system ] || systemctl disable --now mortarmq
PRERM
dpkg-deb --root-owner-group --build "$root" "$target/mortarmq_${version}_$arch.deb" >&2
echo "$target/mortarmq_${version}_$arch.deb"
