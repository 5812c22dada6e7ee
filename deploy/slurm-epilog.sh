#!/bin/sh
# Leaves memtrace-JOB-NODE.txt and .html in the job's working folder. In slurm.conf: Epilog=/path/to/this/file
# It always exits with 0, since an epilog that fails drains its node.

PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
memtrace=${MEMTRACE:-memtrace}
state=${MEMTRACE_STATE_DIR:-/var/lib/memtrace}
node=${SLURMD_NODENAME:-$(hostname)}
folder=${SLURM_JOB_WORK_DIR:-$(getent passwd "$SLURM_JOB_UID" | cut -d: -f6)}

# The owner controls both the recording and the folder, so root touches neither.
as_owner() {
    timeout --kill-after=2 20 setpriv --reuid "$SLURM_JOB_UID" --regid "${SLURM_JOB_GID:-$(id -g "$SLURM_JOB_UID")}" \
        "$groups" --no-new-privs "$@"
}

groups=--clear-groups
getent passwd "$SLURM_JOB_UID" >/dev/null && groups=--init-groups
umask 077
part=
count=1
for recording in "$state/slurm-$SLURM_JOB_ID-u$SLURM_JOB_UID".*.db; do
    [ -f "$recording" ] || continue
    # The monitor needs a moment to see the job's end.
    for _ in 1 2 3 4 5; do
        as_owner "$memtrace" report "$recording" --format json | grep '^  "finished": true' >/dev/null && break
        sleep 1
    done
    for format in txt html; do
        as_owner "$memtrace" report "$recording" --output "$folder/memtrace-$SLURM_JOB_ID-$node$part.$format"
    done
    # A job that was requeued, or had no process here for a while, has several.
    count=$((count + 1))
    part=-$count
    [ "$count" -le 8 ] || break
done
exit 0
