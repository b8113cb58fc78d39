# container.sh WHOLE COMMAND...
# Runs in the guest. Starts COMMAND as Kubernetes would: in a new cgroup with a limit of 150 MiB, which it sees as the
# root, and with a new home folder and host name. WHOLE is the group's memory.oom.group. Only /mnt/volume lasts.
set -eu
group=/sys/fs/cgroup/container
echo +memory >/sys/fs/cgroup/cgroup.subtree_control
mkdir $group
trap 'echo 1 >$group/cgroup.kill; until rmdir $group 2>/dev/null; do sleep 0.2; done' EXIT
echo 150M >$group/memory.max
echo "$1" >$group/memory.oom.group
shift
(
  echo $BASHPID >$group/cgroup.procs
  exec unshare --cgroup --mount --uts bash -euc '
    umount /sys/fs/cgroup
    mount -t cgroup2 cgroup2 /sys/fs/cgroup
    mkdir -p "$HOME"
    mount -t tmpfs tmpfs "$HOME"
    hostname "pod-$$"
    cd "$HOME"
    KUBERNETES_SERVICE_HOST=127.0.0.1 exec "$@"' - "$@"
)
