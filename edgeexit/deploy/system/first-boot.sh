#!/bin/sh
# Installs what `edgeexit provision` wrote to this directory, with no network. It runs on the Pi.

cd "$(dirname "$0")" || exit 1
wheel="$PWD/wheels/@WHEEL@"
unit=/etc/systemd/system/edgeexit-first-boot.service
link=/etc/systemd/system/multi-user.target.wants/edgeexit-first-boot.service

finish() {
    rm -f "$link" "$unit"
    sync
    exit 0
}
[ -f "$wheel" ] || finish

exec >>install.log 2>&1
echo "== Installing edgeexit, at $(date) by this Pi's clock"

# cloud-init never starts this twice, so a unit restarts it at the next boot after a power loss.
if [ ! -s "$unit" ]; then
    printf '[Service]\nExecStart=/bin/sh %s\n' "$PWD/first-boot.sh" >"$unit"
fi
mkdir -p "$(dirname "$link")"
ln -sf "$unit" "$link"
sync

set -- --wheels "$PWD/wheels"
[ -f edgeexit.toml ] && set -- "$@" --config "$PWD/edgeexit.toml"
[ -f model.edgeexit ] && set -- "$@" --model "$PWD/model.edgeexit"

# Let the user that Imager created run `edgeexit status` and `mode` without sudo.
SUDO_USER=$(id -nu 1000 2>/dev/null)
export SUDO_USER

# Only stdout can hold a password, and it stays out of the log.
if release=$(PYTHONPATH="$wheel" /usr/bin/python3 -m edgeexit.deploy.release "$wheel") &&
    "$release/bin/edgeexit" install "$@" >/dev/null; then
    # Every user of the Pi can read this partition, and the config holds passwords.
    # In this order, a power loss leaves either an installable card or one without secrets.
    rm -rf edgeexit.toml model.edgeexit files "$wheel" wheels
    sync
    echo "== Installed. Output of edgeexit doctor:"
    systemctl start dbus.service  # The short boot that runs firstrun.sh does not start it.
    "$release/bin/edgeexit" doctor --config /etc/edgeexit/edgeexit.toml
    echo "== Finished"
else
    echo "== FAILED. Fix the cause above, then run edgeexit provision on this card again."
fi
finish
