#!/bin/sh
# The simulated node's modprobe: logs the call, then loads a module that the simulator staged.
set -eu
state=/.testbed/sim
echo "$*" >>$state/modprobe.log
exec 9>>$state/modprobe.log
flock 9

load() {
    [ ! -e "$state/loaded/$1" ] || return 0
    cp -RP "$state/staged/$1/files/." /
    # Character devices end at the first empty line.
    devices=$(sed '/^$/,$d' /proc/devices && cat "$state/staged/$1/majors" && sed -n '/^$/,$p' /proc/devices)
    echo "$devices" >/proc/devices
    cp "$state/staged/$1/version" "$state/loaded/$1"
}

dry=false
for argument; do
    case $argument in
    -n | --dry-run) dry=true && continue ;;
    -* | /* | *=*) continue ;;
    esac
    module=$(echo "$argument" | tr - _)
    if [ ! -d "$state/staged/$module" ]; then
        echo "modprobe: FATAL: Module $argument not found in directory /lib/modules/$(uname -r)" >&2
        exit 1
    fi
    ! $dry || continue
    load nvidia
    load "$module"
done
