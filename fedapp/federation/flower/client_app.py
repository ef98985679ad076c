"""The Flower `ClientApp` around a site."""

from collections.abc import Callable

from flwr.app import Context, Error, Message
from flwr.client import Client
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import ClientAppCallable

from fedapp.errors import FedappError, RefusalError
from fedapp.federation.flower.link import REFUSED


def client_app(client_for: Callable[[Context], Client], *, is_trusted: bool = True) -> ClientApp:
    """A trusted server, as in a simulation, may be told of errors that quote cells or paths."""
    reported = FedappError if is_trusted else RefusalError

    def client_fn(context: Context) -> Client:  # Flower insists on this signature
        return client_for(context)

    def reply_with_refusals(message: Message, context: Context, call: ClientAppCallable) -> Message:
        try:
            return call(message, context)
        except reported as error:
            return Message(Error(REFUSED, str(error)), reply_to=message)

    return ClientApp(client_fn, mods=[reply_with_refusals])
