# For the sidecars of both the producer and the consumer. MESH_KEY must be the same in both.
version: 1
admin: { listen: "127.0.0.1:0" }
outbound: { listen: "${OUTBOUND}" }
inbound: { ports: [{ listen: "${INBOUND:-127.0.0.1:0}", app: "${APP:-127.0.0.1:8080}" }] }
caller: { customer: { header: x-customer-id } }
context: { keys: [{ env: MESH_KEY }] }
drain: { delay: 0s }
services:
  customers:
    endpoints: ["${CUSTOMERS}"]
    # So that its calls get `x-customer-id` from the context.
    send_context: true
    routes:
      - match: GET /me
        propagate: { ttl: 1m, share: customer }
