"""Plays visitors, checks every page, and says how many calls reached the backend."""

import argparse
import random
import uuid
from collections.abc import Callable

import grpc

from backend import FEATURED, RATES, product
from frontend import Frontend
from protocol import messages, stubs

VISITORS = 20
ADDITIONS = 0.1


def home_pages(shop: Frontend) -> Callable[[], None]:
    carts: dict[str, list[int]] = {str(uuid.uuid4()): [] for _ in range(VISITORS)}

    def visit() -> None:
        (visitor, cart), currency = random.choice(list(carts.items())), random.choice(list(RATES))
        page = shop.home(visitor, currency)
        right = [(product(one).price.cents * RATES[currency] // 100, currency) for one in FEATURED]
        if (page.cart, page.prices) != (cart, right):
            raise SystemExit(f"a wrong page: {page}, where the cart is {cart}")
        if random.random() < ADDITIONS:
            cart.append(random.choice(FEATURED))
            shop.add_to_cart(visitor, cart[-1])

    return visit


def recommendations(shop: Frontend) -> Callable[[], None]:
    def visit() -> None:
        page = shop.recommendations()
        if any(name != product(number).name for number, name in page.items()):
            raise SystemExit(f"a wrong page: {page}")

    return visit


def main() -> None:
    pages = {"home": home_pages, "recommendations": recommendations}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--page", choices=pages, default="home")
    parser.add_argument("--count", type=int, default=300, help="how many pages to ask for")
    parser.add_argument("--backend", default="127.0.0.1:50051", help="where to read the count")
    options = parser.parse_args()

    meter = stubs.MeterStub(grpc.insecure_channel(options.backend, [("grpc.enable_http_proxy", 0)]))
    visit, before = pages[options.page](Frontend()), meter.Read(messages.Nothing()).calls
    for _ in range(options.count):
        visit()
    calls = meter.Read(messages.Nothing()).calls - before
    print(f"{calls / options.count:.2f} calls a page, and every page was right")


if __name__ == "__main__":
    main()
