#!/bin/busybox sh
# Process 1 of the guest. It takes the host's files, read-only, as its root, and runs the command in the file $START.
set -e
[ $$ = 1 ]
/bin/busybox mkdir /proc /host
/bin/busybox mount -t proc proc /proc
/bin/busybox --install -s /bin
for module in /modules/*; do insmod "$module"; done
mount -t 9p -o ro,trans=virtio,cache=loose,msize=512000 host /host
mount --move /proc /host/proc
cd /host
mount -t sysfs sysfs sys
mount -t cgroup2 cgroup2 sys/fs/cgroup
mount -t devtmpfs devtmpfs dev
mkdir dev/shm dev/pts
mount -t devpts devpts dev/pts
ln -s /proc/self/fd dev/fd
for folder in dev/shm mnt run var/lib var/tmp; do mount -t tmpfs tmpfs $folder; done
ip link set lo up
hostname guest
stty -F dev/ttyS1 raw -echo
cd /
start=$(cat /host"$START")
exec switch_root /host /bin/bash -c "$start </dev/ttyS1 3>/dev/ttyS1; exit"
