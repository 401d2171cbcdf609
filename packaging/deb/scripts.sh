# One function for each of dpkg's scripts.
# shellcheck shell=sh disable=SC2154

# A removed package still lists its config files, and a purge deletes them unless they are diverted.
# Nothing is renamed. Owning them instead would make dpkg ask questions, and our own purge delete them.
protect_kept_files() {
    for file in $kept_files; do
        if dpkg-query --search "$file" 2>/dev/null | grep -q '^nvidia-'; then
            dpkg-divert --quiet --package gpukit --no-rename --divert "$file.nvidia" --add "$file" || :
        fi
    done
}

release_kept_files() {
    for file in $kept_files; do
        if [ "$(dpkg-divert --listpackage "$file")" = gpukit ]; then
            dpkg-divert --quiet --package gpukit --no-rename --remove "$file" || :
        fi
    done
}

preinst() {
    protect_kept_files
}

postinst() {
    # Also after a removal that was called off.
    protect_kept_files
    # NVIDIA's package masks its units as it goes. This leaves an administrator's mask alone.
    deb-systemd-helper unmask nvidia-cdi-refresh.path nvidia-cdi-refresh.service >/dev/null 2>&1 || :
    after_install
}

prerm() {
    [ "$1" = remove ] || return 0
    before_removal
    # Now, since dpkg may unpack NVIDIA's package before it runs postrm.
    release_kept_files
}

postrm() {
    case $1 in
    remove) after_removal ;;
    abort-install)
        release_kept_files
        [ -e /usr/bin/nvidia-container-runtime ] ||
            echo "gpukit: the node has no nvidia-container-runtime now. If an engine names it," \
                "install this package again, or nvidia-container-toolkit" >&2
        ;;
    esac
}
