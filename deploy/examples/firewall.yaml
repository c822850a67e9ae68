# For docs/firewall.md: a stand-in for an app, with the firewall of examples/firewall in its pod.
apiVersion: apps/v1
kind: Deployment
metadata: { name: site }
spec:
  selector: { matchLabels: { app: site } }
  template:
    metadata: { labels: { app: site } }
    spec:
      initContainers:
        # It starts before the app, and stops after it.
        - name: firewall
          image: firewall:1
          restartPolicy: Always
          volumeMounts: [{ name: scratch, mountPath: /tmp }]
      containers:
        - name: app
          image: nginx:1.27
          volumeMounts: [{ name: config, mountPath: /etc/nginx/conf.d }]
      volumes:
        - { name: scratch, emptyDir: {} }
        - { name: config, configMap: { name: site } }
---
apiVersion: v1
kind: ConfigMap
metadata: { name: site }
data:
  default.conf: |
    server { listen 8080; return 200 "welcome\n"; }
---
apiVersion: v1
kind: Service
metadata: { name: site }
spec:
  selector: { app: site }
  # With `appProtocol`, nothing but HTTP can reach the port.
  ports: [{ port: 80, targetPort: 8080, appProtocol: http }]
---
apiVersion: nearside.io/v1
kind: WorkloadPolicy
metadata: { name: site }
spec:
  selector: { matchLabels: { app: site } }
  inbound:
    authorize:
      - { name: waf, url: "http://127.0.0.1:8081", body: 64KiB, timeout: 5s }
