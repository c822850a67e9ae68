"""Looks up the customer of each order. For `upgrade`, it changes the plan and looks again."""

import argparse
from urllib.request import OpenerDirector, ProxyHandler, Request, build_opener

from confluent_kafka import Consumer, Message, TopicPartition


def handle(message: Message, sidecar: OpenerDirector) -> str:
    # All that nearside asks of a consumer: the message's headers, on every call.
    lines = dict(message.headers() or []).items()
    headers = {name: value.decode() for name, value in lines if isinstance(value, bytes)}

    def call(method: str, path: str) -> str:
        request = Request(f"http://customers{path}", headers=headers, method=method)
        with sidecar.open(request) as answer:
            is_saved = "hit" in answer.headers.get("cache-status", "")
            return f"{answer.read().decode()} ({'from the context' if is_saved else 'called'})"

    seen = call("GET", "/me")
    if message.value() == b"upgrade":
        call("POST", "/me/upgrade")
        seen += f", then {call('GET', '/me')}"
    return seen


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--broker", required=True)
    parser.add_argument("--sidecar", required=True, help="its outbound port, as HOST:PORT")
    args = parser.parse_args()
    sidecar = build_opener(ProxyHandler({"http": f"http://{args.sidecar}"}))
    consumer = Consumer({"bootstrap.servers": args.broker, "log_level": 2, "group.id": "billing"})
    consumer.assign([TopicPartition("orders", 0, 0)])
    while True:
        message = consumer.poll(1)
        if message is not None and not message.error():
            print(handle(message, sidecar), flush=True)


if __name__ == "__main__":
    main()
