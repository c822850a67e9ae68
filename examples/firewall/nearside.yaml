version: 1
inbound:
  ports: [{ listen: "127.0.0.1:6470", app: "127.0.0.1:8080" }]
  authorize:
    - name: waf
      url: http://127.0.0.1:8081
      body: 64KiB
      timeout: 5s
