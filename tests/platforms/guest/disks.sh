# Runs in the guest, and mounts file systems that each have room for about 3 MB. The files of /mnt/NAME are stored in
# /mnt/stored/NAME, where they can be read past the NFS client's cache.
mkdir -p /mnt/stored/{quota,nfs3,nfs4,nfs4-quota} /mnt/{quota,nfs3,nfs4,nfs4-quota} /var/lib/nfs/v4recovery /run/rpcbind

disk() { # NAME SIZE [the user who has a quota]
  truncate -s "$2" "/run/$1.img"
  mkfs.ext4 -qF -m0 -b 4096 -N 64 -O "^has_journal,^resize_inode${3:+,quota}" "/run/$1.img"
  mount -o "loop${3:+,usrquota}" "/run/$1.img" "/mnt/stored/$1"
  rmdir "/mnt/stored/$1/lost+found"
  chmod 777 "/mnt/stored/$1"
  if [ -n "${3:-}" ]; then setquota -u "$3" 0 3072 0 0 "/mnt/stored/$1"; fi
}
disk quota 64M 0
disk nfs3 3200K
disk nfs4 3200K
disk nfs4-quota 64M 65534
mount --bind /mnt/stored/quota /mnt/quota

touch /var/lib/nfs/{etab,rmtab}
mount -t nfsd nfsd /proc/fs/nfsd
for setting in /proc/fs/nfsd/nfsv4{grace,lease}time /proc/sys/fs/nfs/nlm_grace_period; do echo 10 >"$setting"; done
options=rw,insecure,no_subtree_check
exportfs -i -o $options,crossmnt,fsid=0 127.0.0.1:/mnt
exportfs -i -o $options,no_root_squash,fsid=1 127.0.0.1:/mnt/stored/nfs3
exportfs -i -o $options,no_root_squash,fsid=2 127.0.0.1:/mnt/stored/nfs4
exportfs -i -o $options,root_squash,fsid=3 127.0.0.1:/mnt/stored/nfs4-quota

{ cat /etc/passwd; echo _rpc:x:990:65534::/run/rpcbind:/bin/false; } >/run/passwd
mount --bind /run/passwd /etc/passwd
chown 990 /run/rpcbind
rpcbind >/dev/null 2>&1
rpc.mountd -p 20048 >/dev/null 2>&1
rpc.nfsd -H 127.0.0.1 2

for name in nfs4 nfs4-quota; do
  mount -i -t nfs -o vers=4.2,addr=127.0.0.1,clientaddr=127.0.0.1 "127.0.0.1:/stored/$name" "/mnt/$name"
done
mount -i -t nfs -o vers=3,addr=127.0.0.1,nolock,port=2049,mountport=20048,mountproto=tcp \
  127.0.0.1:/mnt/stored/nfs3 /mnt/nfs3
