#!/usr/bin/env bash
# Builds target/mortarmq_VERSION_ARCH.deb, and prints its path. It needs dpkg-dev.
# DEBEMAIL is the address that the package gives for its maintainer.
set -euo pipefail
cd "$(dirname "$0")/.."
target=${CARGO_TARGET_DIR:-target}
if [[ -z ${MORTARMQ_BIN:-} ]]; then
    cargo build --locked --release
    MORTARMQ_BIN=$target/release/mortarmq
fi
version=$("$MORTARMQ_BIN" --version | cut -d' ' -f2) arch=$(dpkg --print-architecture)
maintainer="The MortarMQ project <${DEBEMAIL:-maintainer@mortarmq.invalid}>"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
umask 022
root=$work/debian/mortarmq
put() { install -D -m "${2:-644}" /dev/stdin "$root/$1"; }

install -D -s "$MORTARMQ_BIN" "$root/usr/bin/mortarmq"
put usr/lib/systemd/system/mortarmq.service <scripts/deploy/mortarmq.service
# An upgrade may replace this file, and must not bring a quota that nobody asked for.
sed -e 's|^data_dir = .*|data_dir = "/var/lib/mortarmq"|; s|^topic_max_bytes|# &|; s| Of the keys.*||' \
    scripts/deploy/mortarmq.toml | put etc/mortarmq/mortarmq.toml
"$MORTARMQ_BIN" man | gzip -9n | put usr/share/man/man1/mortarmq.1.gz
"$MORTARMQ_BIN" completions bash | put usr/share/bash-completion/completions/mortarmq
"$MORTARMQ_BIN" completions zsh | put usr/share/zsh/vendor-completions/_mortarmq
"$MORTARMQ_BIN" completions fish | put usr/share/fish/vendor_completions.d/mortarmq.fish
doc=usr/share/doc/mortarmq
put $doc/copyright <scripts/deploy/debian/copyright
printf 'mortarmq (%s) unstable; urgency=medium\n\n  * See docs/upgrading.md.\n\n -- %s  %s\n' \
    "$version" "$maintainer" "$(date -R -d "@${SOURCE_DATE_EPOCH:-$EPOCHSECONDS}")" | gzip -9n | put $doc/changelog.gz
cp -r --no-preserve=mode --parents README.md docs scripts/deploy "$root/$doc"
rm -r "$root/$doc/scripts/deploy/debian"

# dpkg-shlibdeps reads the oldest libraries that will do from the symbols that the binary uses.
mkdir "$root/DEBIAN"
touch "$work/debian/control"
libraries=$(cd "$work" && dpkg-shlibdeps -O "$root/usr/bin/mortarmq" | sed 's/^shlibs:Depends=//')
(cd "$root" && find usr -type f -exec md5sum {} + | sort -k 2) | put DEBIAN/md5sums
echo /etc/mortarmq/mortarmq.toml | put DEBIAN/conffiles
sed -e "s|@version@|$version|; s|@arch@|$arch|; s|@maintainer@|$maintainer|" \
    -e "s|@libraries@|$libraries|; s|@size@|$(du -sk --apparent-size "$root" | cut -f1)|" \
    scripts/deploy/debian/control | put DEBIAN/control
install scripts/deploy/debian/{postinst,prerm,postrm} "$root/DEBIAN"
dpkg-deb --root-owner-group --build "$root" "$target/mortarmq_${version}_$arch.deb" >&2
echo "$target/mortarmq_${version}_$arch.deb"
