"""The shop's messages and stubs, compiled from shop.proto as the program starts."""

from typing import Any

import grpc

_modules: Any = grpc.protos_and_services("shop.proto")
messages, stubs = _modules
