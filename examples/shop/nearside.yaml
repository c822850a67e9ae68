version: 1
mode: observe
outbound: { connect: inspect }
services:
  ads: { endpoints: [127.0.0.1:50051] }
  cart: { endpoints: [127.0.0.1:50051] }
  catalog: { endpoints: [127.0.0.1:50051] }
  currency: { endpoints: [127.0.0.1:50051] }
