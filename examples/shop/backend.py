"""The shop's gRPC services, on one port: `backend.py [PORT]`."""

import random
import sys
import threading
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc

from protocol import messages

RATES = {"EUR": 100, "USD": 108, "GBP": 85, "JPY": 16_200}
ADVERTS = ["Teapots, half price", "New: travel mugs", "Free delivery this week"]
FEATURED = range(1, 10)

Method = Callable[[Any], Any]


class Shop:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.calls = 0
        self.carts: defaultdict[str, list[int]] = defaultdict(list)

    def services(self) -> dict[str, dict[str, Method]]:
        return {
            "Currency": {
                "ListCurrencies": lambda _: messages.Currencies(codes=RATES),
                "Convert": convert,
            },
            "Catalog": {
                "ListProducts": lambda _: messages.Products(products=map(product, FEATURED)),
                "GetProduct": lambda asked: product(asked.id),
                "BatchGetProducts": lambda asked: messages.Products(
                    products=map(product, asked.ids)
                ),
            },
            "Cart": {
                "GetCart": lambda visitor: messages.ProductIds(ids=self.carts[visitor.name]),
                "AddItem": self.add_item,
            },
            "Ads": {"GetAd": lambda _: messages.Advert(text=random.choice(ADVERTS))},
            "Meter": {"Read": lambda _: messages.Reading(calls=self.calls)},
        }

    def add_item(self, addition: Any) -> Any:
        self.carts[addition.visitor].append(addition.product_id)
        return messages.Nothing()

    def handler(self, service: str, name: str, method: Method) -> Any:
        described = messages.DESCRIPTOR.services_by_name[service].methods_by_name[name]
        request_type = getattr(messages, described.input_type.name)

        def serve(request: bytes, _context: grpc.ServicerContext) -> Any:
            with self.lock:
                self.calls += service != "Meter"
                return method(request_type.FromString(request)).SerializeToString()

        return grpc.unary_unary_rpc_method_handler(serve)


def product(number: int) -> Any:
    price = messages.Money(currency="EUR", cents=199 + 150 * number)
    return messages.Product(id=number, name=f"Product {number}", price=price)


def convert(conversion: Any) -> Any:
    cents = conversion.price.cents * RATES[conversion.to] // RATES[conversion.price.currency]
    return messages.Money(currency=conversion.to, cents=cents)


def main(port: str = "50051") -> None:
    shop, server = Shop(), grpc.server(ThreadPoolExecutor(8))
    for service, methods in shop.services().items():
        handlers = {name: shop.handler(service, name, own) for name, own in methods.items()}
        generic = grpc.method_handlers_generic_handler(f"shop.{service}", handlers)
        server.add_generic_rpc_handlers([generic])
    bound = server.add_insecure_port(f"127.0.0.1:{port}")
    server.start()
    print(bound, flush=True)
    server.wait_for_termination()


if __name__ == "__main__":
    main(*sys.argv[1:])
