# The steps that the deb and the rpm share. Each of their scripts starts with these functions.
# No step may fail: a package that is half installed or half removed would be worse.
# shellcheck shell=sh

config=/etc/nvidia-container-runtime/config.toml
state=/var/lib/gpukit/package
# A hard link, which needs no space on a disk that is full.
spare_runtime=/usr/bin/.gpukit-runtime.spare
# Some releases of NVIDIA's packages own these, and delete them as they go.
# shellcheck disable=SC2034
kept_files="$config /etc/nvidia-container-toolkit/nvidia-cdi-refresh.env /etc/docker/daemon.json"

systemd() {
    [ ! -d /run/systemd/system ] || systemctl "$@" >/dev/null 2>&1 || :
}

after_install() {
    # Scripts expect a file to edit. It is the administrator's from here on, and no package touches it.
    # One that was deleted comes back with its recorded keys, since the defaults may be wider.
    [ -e "$config" ] || [ -L "$config" ] || /usr/bin/nvidia-ctk config --in-place --config-file "$config" || :
    # Left by a removal that was called off.
    rm -f "$spare_runtime" || :
    [ ! -d /run/udev ] || udevadm control --reload-rules >/dev/null 2>&1 || :
    systemd daemon-reload
    systemd restart nvidia-cdi-refresh.path
    # Without a driver it keeps trying, which must not hold up the install.
    systemd restart --no-block nvidia-cdi-refresh.service
    systemd try-restart gpukit-agent.service
    if [ -e /usr/local/nvidia/toolkit ]; then
        echo "gpukit: engines that name /usr/local/nvidia/toolkit keep using that, not this package"
    fi
}

before_removal() {
    # rpm has installed NVIDIA's units of these names by now, if it is swapping back.
    if [ "$(readlink /usr/bin/nvidia-ctk)" = gpukit ]; then
        systemd stop nvidia-cdi-refresh.path nvidia-cdi-refresh.service
    fi
    systemd stop gpukit-agent.service
    systemctl disable gpukit-agent.service >/dev/null 2>&1 || :
    # If this fails, any engine may still name the runtime, and no placeholder is ready.
    /usr/bin/gpukit before-package-removal || ln -f /usr/bin/gpukit-runtime "$spare_runtime" ||
        echo "gpukit: check that no engine's config still names nvidia-container-runtime" >&2
}

after_removal() {
    for placeholder in "$state"/placeholders/*; do
        program=/usr/bin/${placeholder##*/}
        if [ -f "$placeholder" ] && [ ! -e "$program" ] && mv -Z "$placeholder" "$program"; then
            echo "gpukit: $program is still named by an engine or a container," \
                "so a script that gives no GPU has taken its place"
        fi
    done
    for program in /usr/bin/nvidia-container-runtime /usr/bin/nvidia-container-runtime.cdi \
        /usr/bin/nvidia-container-runtime.legacy; do
        if [ -f "$spare_runtime" ] && [ ! -e "$program" ] && ln "$spare_runtime" "$program"; then
            echo "gpukit: $program stays; delete it once no engine's config names it" >&2
        fi
    done
    # The journal is still there only if a handler had to stay in an engine's config.
    rm -rf "$state/placeholders" "$spare_runtime" || :
    [ -e "$state/journal.json" ] || rm -rf "$state" || :
    systemd daemon-reload
}
