#!/usr/bin/env bash
# Installs, removes, reinstalls and purges the package on this host, so run it as root on one that
# can be thrown away. It refuses a host that has the package or its data.
set -euo pipefail
cd "$(dirname "$0")/.."
data=/var/lib/mortarmq
if [[ -e $data || -e /etc/mortarmq ]]; then
    echo "this host has $data or /etc/mortarmq; use another" >&2
    exit 2
fi
deb=$(scripts/deb.sh)
enablement() { systemctl is-enabled mortarmq 2>/dev/null || true; }

dpkg -i "$deb"
runuser -u mortarmq -- mortarmq doctor --config /etc/mortarmq/mortarmq.toml
systemctl enable mortarmq
touch $data/message
dpkg --remove mortarmq
[[ ! -e /usr/bin/mortarmq ]]
dpkg -i "$deb"
[[ $(enablement) == enabled ]]
dpkg --purge mortarmq
[[ -e $data/message && ! -e /etc/mortarmq ]]
dpkg -i "$deb"
[[ $(enablement) == disabled ]]
rm $data/message
dpkg --purge mortarmq
userdel mortarmq
echo "the package installs, stays enabled through a reinstall, and leaves messages alone"
