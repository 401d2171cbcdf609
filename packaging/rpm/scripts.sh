# One function for each of rpm's scripts. $1 is how many versions are installed afterwards.
# shellcheck shell=sh disable=SC2154

saved=$state/saved

# It may run several times in a transaction, and the first copy is the administrator's.
save_kept_files() {
    for file in $kept_files; do
        [ ! -e "$file" ] || [ -e "$saved/${file##*/}" ] || { mkdir -p "$saved" && cp -a "$file" "$saved"; } || :
    done
}

pre() {
    [ "$1" = 1 ] || return 0
    # NVIDIA's packages are erased after ours is installed.
    save_kept_files
}

posttrans() {
    for file in $kept_files; do
        if [ -e "$saved/${file##*/}" ] && [ ! -e "$file" ]; then
            { mkdir -p "${file%/*}" && cp -a "$saved/${file##*/}" "$file"; } || :
        fi
    done
    rm -rf "$saved" || :
    after_install
}

preun() {
    [ "$1" = 0 ] || return 0
    # On the way back, a package of NVIDIA's that owns one of these has just set the administrator's aside.
    for file in $kept_files; do
        copy=$saved/${file##*/}
        if [ -e "$copy" ] && [ -e "$file.rpmorig" ] && [ "$(cat "$copy")" = "$(cat "$file.rpmorig")" ]; then
            mv -f "$file.rpmorig" "$file" || :
        fi
    done
    before_removal
}

postun() {
    [ "$1" != 0 ] || after_removal
}
