#!/busybox sh
# The test guest's first process: makes the host's files its root, runs /script there, and powers off.
/busybox mkdir /bin /host
/busybox --install -s /bin
for module in /*.ko; do
    [ -e "$module" ] && insmod "$module"
done
mount -t virtiofs -o ro host /host
mount -t proc proc /host/proc
mount -t sysfs sysfs /host/sys
mount -t devtmpfs devtmpfs /host/dev
mkdir /host/dev/pts /host/dev/shm
mount -t devpts devpts /host/dev/pts
for folder in dev/shm run var/tmp; do
    mount -t tmpfs -o mode=1777 tmpfs /host/$folder
done
mount -t cgroup2 cgroup2 /host/sys/fs/cgroup
ip link set lo up
cp /script /busybox /host/run
echo "guest: booted"
export TMPDIR=/var/tmp PATH=/usr/sbin:/usr/bin:/sbin:/bin
exec /busybox switch_root /host /bin/sh -c '/bin/sh /run/script; /run/busybox poweroff -f'
