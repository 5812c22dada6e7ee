# Build deploy/Dockerfile, push it to your registry, and put its name in `image`.
apiVersion: v1
kind: Namespace
metadata:
  name: memtrace
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: memtrace
  namespace: memtrace
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: memtrace
  template:
    metadata:
      labels:
        app.kubernetes.io/name: memtrace
      annotations:
        # Scrape with honor_labels, so that namespace, pod and container stay those of the job.
        prometheus.io/scrape: "true"
        prometheus.io/port: "19767"
    spec:
      hostPID: true
      automountServiceAccountToken: false
      nodeSelector:
        kubernetes.io/os: linux
        kubernetes.io/arch: amd64
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
      containers:
        - name: memtrace
          image: memtrace:0.1.0
          args: ["monitor", "--listen", "0.0.0.0:19767"]
          ports:
            - name: metrics
              containerPort: 19767
          livenessProbe:
            httpGet:
              path: /healthz
              port: metrics
            initialDelaySeconds: 10
            timeoutSeconds: 5
          resources:
            requests:
              cpu: 50m
              memory: 300Mi
            limits:
              memory: 2Gi
          securityContext:
            # No other setting gives a container the node's cgroup namespace, in which the jobs' limits are.
            privileged: true
            readOnlyRootFilesystem: true
          volumeMounts:
            - { name: recordings, mountPath: /var/lib/memtrace }
            - { name: cgroups, mountPath: /sys/fs/cgroup, readOnly: true }
            # The names in these two folders give each container its pod and namespace.
            - { name: container-logs, mountPath: /var/log/containers, readOnly: true }
            - { name: pod-logs, mountPath: /var/log/pods, readOnly: true }
      volumes:
        - { name: recordings, hostPath: { path: /var/lib/memtrace, type: DirectoryOrCreate } }
        - { name: cgroups, hostPath: { path: /sys/fs/cgroup } }
        - { name: container-logs, hostPath: { path: /var/log/containers } }
        - { name: pod-logs, hostPath: { path: /var/log/pods } }
