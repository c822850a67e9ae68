# Takes the eight calls down to three. Each policy is for the Service of its name.
---
apiVersion: nearside.io/v1
kind: ServicePolicy
metadata: { name: customers }
spec:
  routes:
    - match: GET /customers/{id}
      cache: { ttl: 1m }
      propagate: { ttl: 10s }
---
apiVersion: nearside.io/v1
kind: ServicePolicy
metadata: { name: users }
spec:
  routes:
    - match: GET /users/{id}
      cache: { ttl: 1m }
---
apiVersion: nearside.io/v1
kind: ServicePolicy
metadata: { name: deals }
spec:
  send_context: true
---
apiVersion: nearside.io/v1
kind: ServicePolicy
metadata: { name: contacts }
spec:
  send_context: true
---
apiVersion: nearside.io/v1
kind: ServicePolicy
metadata: { name: activities }
spec:
  send_context: true
