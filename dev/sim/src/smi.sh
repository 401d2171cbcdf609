#!/bin/sh
# The simulated node's nvidia-smi. All that it can do is reset GPUs: `-r -i ADDRESS,…`.
case ${1:-} in -r | --gpu-reset)
    state=/.testbed/sim
    [ -w $state/changes ] || state=/proc/1/root/.testbed/sim
    if ! flock -n $state/clients true; then
        echo "GPU $3 is currently in use by another process."
        exit 255
    fi
    for address in $(echo "$3" | tr , ' '); do
        gpu=$(sed -n "s/[.]bus_id=$address\$//p" $state/nvml)
        sed -i "/^${gpu}[.]mig=/d; s/^${gpu}[.]mig_pending=\(.*\)/&\n$gpu.mig=\1/" $state/changes
    done
    ;;
esac
