"""The shop's pages, as data. It knows nothing of nearside: gRPC obeys `grpc_proxy` by itself."""

import random
from dataclasses import dataclass

import grpc

from protocol import messages, stubs

DEADLINE = 10
PRODUCTS = 100_000


@dataclass
class Home:
    prices: list[tuple[int, str]]
    cart: list[int]
    advert: str


class Frontend:
    def __init__(self) -> None:
        self.currency = stubs.CurrencyStub(grpc.insecure_channel("currency:50051"))
        self.catalog = stubs.CatalogStub(grpc.insecure_channel("catalog:50051"))
        self.cart = stubs.CartStub(grpc.insecure_channel("cart:50051"))
        self.ads = stubs.AdsStub(grpc.insecure_channel("ads:50051"))

    def home(self, visitor: str, currency: str) -> Home:
        """Makes 13 calls."""
        nothing = messages.Nothing()
        codes = self.currency.ListCurrencies(nothing, timeout=DEADLINE).codes
        products = self.catalog.ListProducts(nothing, timeout=DEADLINE).products
        cart = self.cart.GetCart(messages.Visitor(name=visitor), timeout=DEADLINE)
        to = currency if currency in codes else codes[0]
        prices = [
            self.currency.Convert(messages.Conversion(price=one.price, to=to), timeout=DEADLINE)
            for one in products
        ]
        advert = self.ads.GetAd(nothing, timeout=DEADLINE)
        return Home([(one.cents, one.currency) for one in prices], list(cart.ids), advert.text)

    def recommendations(self) -> dict[int, str]:
        """Looks up ten products at once."""
        lookups = {
            number: self.catalog.GetProduct.future(messages.ProductId(id=number), timeout=DEADLINE)
            for number in random.sample(range(1, PRODUCTS), 10)
        }
        return {number: lookup.result().name for number, lookup in lookups.items()}

    def add_to_cart(self, visitor: str, product: int) -> None:
        self.cart.AddItem(messages.Addition(visitor=visitor, product_id=product), timeout=DEADLINE)
