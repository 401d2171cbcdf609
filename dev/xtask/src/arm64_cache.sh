# Has the arm64 hook write the linker cache of an arm64 root, and glibc's own programs judge it.
# shellcheck shell=sh
qemu=$1 debian=$3 programs=$4 root=/srv/bundle/rootfs lib=lib/aarch64-linux-gnu

inside() { chroot $root /qemu "$@"; }
entries() { inside /sbin/ldconfig -p | grep '=>'; }

mkdir -p /srv/bundle
cp -a "$debian" $root
cp "$qemu" $root/qemu
cp "$programs/gpukit" $root/
echo 'include /etc/ld.so.conf.d/*.conf' >$root/etc/ld.so.conf
echo /opt/image >$root/etc/ld.so.conf.d/image.conf
echo '{"root": {"path": "rootfs"}}' >/srv/bundle/config.json
mkdir -p $root/opt/driver $root/opt/image
mv $root/$lib/libpthread.so.0 $root/opt/image/

# First with no cache in the image, and then with ldconfig's.
mv $root/$lib/libgcc_s.so.1 /srv/
for start in none ldconfig; do
    rm -f $root/etc/ld.so.cache $root/opt/driver/*
    [ $start = none ] || inside /sbin/ldconfig
    # As a driver's library comes: without the link for its SONAME.
    cp /srv/libgcc_s.so.1 $root/opt/driver/libgcc_s.so.1.570
    if inside /gpukit --version 2>/dev/null; then
        echo "the loader finds the library without our cache, so this would show nothing" >&2
        exit 1
    fi
    echo '{"ociVersion": "1.0.2", "id": "a", "status": "creating", "bundle": "/srv/bundle"}' |
        "$qemu" -0 nvidia-cdi-hook "$programs/gpukit-runtime" update-ldcache --folder /opt/driver
    inside /gpukit --version
    inside /lib/ld-linux-aarch64.so.1 --list /gpukit | grep /opt/driver/libgcc_s.so.1
    entries >/srv/ours
    inside /sbin/ldconfig
    entries | diff /srv/ours -
    echo "from $start: the loader uses our cache, whose $(wc -l </srv/ours) entries are ldconfig's"
done
