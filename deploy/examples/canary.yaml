# For docs/canaries.md: two versions of `prices`, each of which says which it is, and a caller.
apiVersion: v1
kind: ConfigMap
metadata: { name: prices }
data:
  stable: server { listen 8080; return 200 "stable\n"; }
  canary: server { listen 8080; return 200 "canary\n"; }
---
apiVersion: apps/v1
kind: Deployment
metadata: { name: prices }
spec:
  selector: { matchLabels: { app: prices, track: stable } }
  template:
    metadata: { labels: { app: prices, track: stable } }
    spec:
      containers:
        - name: app
          image: nginx:1.27
          volumeMounts: [{ name: config, mountPath: /etc/nginx/conf.d }]
      volumes: [{ name: config, configMap: { name: prices, items: [{ key: stable, path: default.conf }] } }]
---
apiVersion: apps/v1
kind: Deployment
metadata: { name: prices-canary }
spec:
  selector: { matchLabels: { app: prices, track: canary } }
  template:
    metadata: { labels: { app: prices, track: canary } }
    spec:
      containers:
        - name: app
          image: nginx:1.27
          volumeMounts: [{ name: config, mountPath: /etc/nginx/conf.d }]
      volumes: [{ name: config, configMap: { name: prices, items: [{ key: canary, path: default.conf }] } }]
---
apiVersion: v1
kind: Service
metadata: { name: prices }
spec:
  selector: { app: prices, track: stable }
  ports: [{ port: 80, targetPort: 8080 }]
---
apiVersion: v1
kind: Service
metadata: { name: prices-canary }
spec:
  selector: { app: prices, track: canary }
  ports: [{ port: 80, targetPort: 8080 }]
---
apiVersion: apps/v1
kind: Deployment
metadata: { name: web }
spec:
  selector: { matchLabels: { app: web } }
  template:
    metadata: { labels: { app: web } }
    spec:
      containers: [{ name: app, image: "nginx:1.27" }]
